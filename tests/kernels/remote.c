/* Serves calls of the C library over stdin and stdout, for builds that Python cannot load.
 * Every buffer is an allocation of its own that ends where the buffer ends. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hvdc.h"

enum { MOST_ARGUMENTS = 8, MOST_BUFFERS = 1024 };
typedef union {
    uint64_t integer;
    void *pointer;
} argument;

#include "calls.h" /* Generated: uint64_t call(uint64_t function, const argument *a). */

static void receive(void *data, size_t size) {
    if (size && fread(data, size, 1, stdin) != 1) exit(0);
}

static uint64_t next(void) {
    uint64_t number;
    receive(&number, sizeof number);
    return number;
}

int main(void) {
    for (;;) {
        argument arguments[MOST_ARGUMENTS];
        void *allocations[MOST_BUFFERS];
        char *buffers[MOST_BUFFERS];
        uint64_t sizes[MOST_BUFFERS];
        const uint64_t function = next(), count = next();
        for (uint64_t i = 0; i < count; i++) {
            sizes[i] = next();
            const uint64_t misalignment = next();
            if (posix_memalign(&allocations[i], 64, sizes[i] + misalignment)) return 1;
            buffers[i] = (char *)allocations[i] + misalignment;
            receive(buffers[i], sizes[i]);
        }
        /* Some buffers hold the addresses of others. */
        for (uint64_t left = next(); left; left--) {
            const uint64_t holder = next(), word = next(), target = next();
            memcpy(buffers[holder] + 8 * word, &buffers[target], 8);
        }
        for (uint64_t i = 0, given = next(); i < given; i++) {
            const uint64_t is_buffer = next();
            arguments[i].integer = next();
            if (is_buffer) arguments[i].pointer = buffers[arguments[i].integer];
        }
        const uint64_t result = call(function, arguments);
        fwrite(&result, sizeof result, 1, stdout);
        for (uint64_t i = 0; i < count; i++) {
            fwrite(buffers[i], 1, sizes[i], stdout);
            free(allocations[i]);
        }
        fflush(stdout);
    }
}
