/* Serves calls of the C library over stdin and stdout, for builds that Python cannot load.
 * Every buffer is an allocation of its own that ends where the buffer ends. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hvdc.h"

enum { NUMBER, BUFFER, ALIAS, MOST_ARGUMENTS = 16 };
typedef union {
    uint64_t integer;
    double real;
    void *pointer;
} argument;

#include "calls.h" /* Generated: uint64_t call(uint64_t function, const argument *a). */

static void receive(void *data, size_t size) {
    if (size && fread(data, size, 1, stdin) != 1) exit(0);
}

int main(void) {
    for (;;) {
        uint64_t head[2], fields[MOST_ARGUMENTS][3];
        argument arguments[MOST_ARGUMENTS];
        void *allocations[MOST_ARGUMENTS] = {0};
        receive(head, sizeof head);
        for (uint64_t i = 0; i < head[1]; i++) {
            receive(fields[i], sizeof fields[i]);
            const uint64_t kind = fields[i][0], value = fields[i][1], misalignment = fields[i][2];
            arguments[i].integer = value;
            if (kind == ALIAS) arguments[i] = arguments[value];
            if (kind == BUFFER) {
                if (posix_memalign(&allocations[i], 64, value + misalignment)) return 1;
                arguments[i].pointer = (char *)allocations[i] + misalignment;
                receive(arguments[i].pointer, value);
            }
        }
        const uint64_t result = call(head[0], arguments);
        fwrite(&result, sizeof result, 1, stdout);
        for (uint64_t i = 0; i < head[1]; i++) {
            if (fields[i][0] == BUFFER) fwrite(arguments[i].pointer, 1, fields[i][1], stdout);
            free(allocations[i]);
        }
        fflush(stdout);
    }
}
