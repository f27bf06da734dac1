/* What the kernels on a table share. Each is a function of one chunk. */
#ifndef HVDC_TABLE_H
#define HVDC_TABLE_H
#include "internal.h"

#define BUFFER(name) _Alignas(64) float name[HVDC_CHUNK]

typedef struct call call;

/* `size` values from value `at` of a piece, which is value `offset` of its tensor. */
typedef struct {
    const hvdc_tensor *tensor;
    const hvdc_piece *piece;
    size_t row, at, offset, size;
} chunk;

typedef int chunk_function(const call *c, const chunk *k);

struct call {
    chunk_function *function;
    const hvdc_kernels *kernels;
    const hvdc_table *table;
    const hvdc_format *format;
    const hvdc_payloads *payloads;
    uint8_t *payload;
    int undo;
};

/* Run a kernel of the instruction set on the values of chunk `k`. */
#define KERNEL(name, ...) c->kernels->name(&(hvdc_job){__VA_ARGS__}, 0, k->size)

/* Threads divide the chunks of all the table's pieces. */
int hvdc_each_chunk(const hvdc_cpu *cpu, call c);

INLINE float *from(float *array, size_t offset) { return array ? array + offset : NULL; }

/* The chunk's values of a tensor of any dtype: in place if they are float32, else in `buffer`. */
static inline const float *widened(const call *c, const chunk *k, const uint8_t *array, int dtype,
                            float *buffer) {
    if (dtype == HVDC_FLOAT32) return (const float *)array + k->offset;
    KERNEL(mean, .dtype = dtype, .rows = array + 2 * k->offset, .count = 1, .out = buffer);
    return buffer;
}

#endif
