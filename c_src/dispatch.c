/* Chooses the kernels of an instruction set and spreads a call over threads. */
#include "internal.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#endif

static const hvdc_kernels *const tables[HVDC_ISA_COUNT] = {
    [HVDC_SCALAR] = &hvdc_scalar,
#if defined(__x86_64__)
    [HVDC_AVX2] = &hvdc_avx2,
    [HVDC_AVX512] = &hvdc_avx512,
#elif defined(__aarch64__)
    [HVDC_NEON] = &hvdc_neon,
#endif
};

int hvdc_isa_supported(int isa) {
    if (isa < 0 || isa >= HVDC_ISA_COUNT || !tables[isa]) return 0;
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (isa == HVDC_AVX2)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (isa == HVDC_AVX512)
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
#endif
    return 1;
}

int hvdc_has_openmp(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}

uint64_t hvdc_enter_ieee(void) {
    uint64_t saved = 0;
#if defined(__x86_64__)
    saved = _mm_getcsr();
    _mm_setcsr(0x1f80);
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved) : : "memory");
#endif
    return saved;
}

void hvdc_leave_ieee(uint64_t saved) {
#if defined(__x86_64__)
    _mm_setcsr((unsigned)saved);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(saved) : "memory");
#else
    (void)saved;
#endif
}

const hvdc_kernels *hvdc_kernels_of(const hvdc_cpu *cpu) { return tables[cpu->isa]; }

static int run_range(hvdc_task *task, const void *argument, size_t begin, size_t end, int thread) {
    const uint64_t saved = hvdc_enter_ieee();
    const int status = task(argument, begin, end, thread);
    hvdc_leave_ieee(saved);
    return status;
}

int hvdc_spread(const hvdc_cpu *cpu, hvdc_task *task, const void *argument, size_t items,
                size_t grain) {
#ifdef _OPENMP
    const size_t grains = (items + grain - 1) / grain;
    const int threads = (int)min_size((size_t)cpu->threads, items / grain);
    if (threads > 1) {
        int status = 0;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(| : status)
        for (int t = 0; t < threads; t++) {
            const size_t begin = grains * (size_t)t / (size_t)threads * grain;
            const size_t end = grains * (size_t)(t + 1) / (size_t)threads * grain;
            status |= run_range(task, argument, begin, min_size(end, items), t);
        }
        return status;
    }
#else
    (void)cpu;
    (void)grain;
#endif
    return items ? run_range(task, argument, 0, items, 0) : 0;
}

typedef struct {
    hvdc_kernel *kernel;
    hvdc_job job;
} flat_call;

static int run_flat(const void *argument, size_t begin, size_t end, int thread) {
    const flat_call *call = argument;
    (void)thread;
    return call->kernel(&call->job, begin, end);
}

#define RUN(kernel, ...) \
    hvdc_spread(cpu, run_flat, &(flat_call){tables[cpu->isa]->kernel, {__VA_ARGS__}}, n, THREAD_GRAIN)

void hvdc_narrow(const hvdc_cpu *cpu, int dtype, const float *x, size_t n, uint8_t *out) {
    RUN(narrow, .dtype = dtype, .x = x, .bytes = out);
}

int hvdc_mean(const hvdc_cpu *cpu, int dtype, const hvdc_payloads *payloads, size_t start,
              size_t n, float *out) {
    return RUN(mean, .dtype = dtype, .rows = payloads->bytes + start, .stride = payloads->stride,
               .count = payloads->count, .out = out);
}

void hvdc_mark(const hvdc_cpu *cpu, const float *x, float *residual, float residual_scale, size_t n,
               uint32_t threshold, uint8_t *marks) {
    RUN(mark, .x = x, .residual = residual, .residual_scale = residual_scale,
        .threshold = threshold, .bytes = marks);
}
