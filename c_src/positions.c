/* Choosing and coding the positions that the sparse codecs send. */
#include "internal.h"

enum { MOST_SAMPLES = 1 << 15, RADIX_BITS = 11, RADIX = 1 << RADIX_BITS };

INLINE uint32_t key_of(float x) { return float_bits(x) & MAGNITUDE; }

/* The key of the k-th largest value, by radix selection. `ties` of those k have that key. */
static uint32_t kth_key(const float *x, size_t n, size_t k, size_t *ties) {
    uint64_t prefix = 0;
    for (int shift = 2 * RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        size_t counts[RADIX] = {0};
        for (size_t i = 0; i < n; i++) {
            const uint64_t high = key_of(x[i]) >> shift;
            counts[high % RADIX] += high / RADIX == prefix;
        }
        size_t digit = RADIX - 1;
        for (; counts[digit] < k; digit--) k -= counts[digit];
        prefix = prefix * RADIX + digit;
    }
    *ties = k;
    return (uint32_t)prefix;
}

/* List the top k of `x` in order. `at` gives each value's position, or is NULL for its index. */
static void list_top(const float *x, const int64_t *at, size_t n, size_t k, int64_t *positions) {
    size_t ties, found = 0;
    const uint32_t least = kth_key(x, n, k, &ties);
    for (size_t i = 0; found < k; i++) {
        const uint32_t key = key_of(x[i]);
        const size_t tie = key == least && ties;
        positions[found] = at ? at[i] : (int64_t)i;
        found += (key > least) | tie;
        ties -= tie;
    }
}

INLINE size_t mark_words(size_t n) { return (n + 63) / 64; }
INLINE size_t sample_count(size_t n) { return min_size(n / 32 + 1, MOST_SAMPLES); }
/* The sample borrows the candidates' room, so that is never smaller. */
INLINE size_t most_candidates(size_t n, size_t k) {
    return min_size(n, 2 * k + n / 128 + 1024 + sample_count(n));
}

size_t hvdc_top_scratch(size_t n, size_t k) { return mark_words(n) + 2 * most_candidates(n, k); }

/* A key that very likely has a few more than k values at or above it. Never 0. */
static uint32_t guess_threshold(const float *x, const float *residual, float residual_scale,
                                size_t n, size_t k, int64_t *at, float *sample) {
    const size_t count = sample_count(n);
    hvdc_random_positions(0, 0, n, count, at);
    for (size_t i = 0; i < count; i++)
        sample[i] = x[at[i]] + (residual ? residual_scale * residual[at[i]] : 0);
    const double expected = (double)count * (double)k / (double)n;
    const size_t rank = (size_t)(expected + 3 * sqrt(expected)) + 3;
    size_t ties;
    const uint32_t key = rank < count ? kth_key(sample, count, rank, &ties) : 0;
    return key ? key : 1;
}

/* A sampled threshold thins the values to a few candidates in the pass that adds the residual.
 * If the guess was bad, all values are searched, so the answer is exact either way. */
void hvdc_top_positions(const hvdc_cpu *cpu, const float *x, float *residual, float residual_scale,
                        size_t n, size_t k, uint64_t *scratch, int64_t *positions) {
    const size_t words = mark_words(n), capacity = most_candidates(n, k);
    uint64_t *marks = scratch;
    int64_t *at = (int64_t *)scratch + words;
    float *values = (float *)(at + capacity);
    const float *sum = residual ? residual : x;

    const uint32_t threshold = guess_threshold(x, residual, residual_scale, n, k, at, values);
    hvdc_mark(cpu, x, residual, residual_scale, n, threshold, (uint8_t *)marks);
    size_t count = 0;
    for (size_t w = 0; w < words && count <= capacity; w++)
        for (uint64_t word = marks[w]; word; word &= word - 1, count++)
            if (count < capacity) at[count] = (int64_t)(64 * w) + __builtin_ctzll(word);

    if (count < k && threshold == 1) { /* Too few values are not zero: add the first zeros. */
        size_t zeros = k - count, found = 0, next = 0;
        for (size_t i = 0; zeros; i++) {
            const size_t marked = marks[i / 64] >> (i % 64) & 1;
            positions[found++] = (int64_t)i;
            next += marked;
            zeros -= !marked;
        }
        memcpy(positions + found, at + next, (k - found) * sizeof *at);
    } else if (count < k || count > capacity) {
        list_top(sum, NULL, n, k, positions);
    } else {
        for (size_t i = 0; i < count; i++) values[i] = sum[at[i]];
        list_top(values, at, count, k, positions);
    }
}

void hvdc_random_positions(uint64_t key, size_t shift, size_t n, size_t k, int64_t *positions) {
    const size_t length = n / k, longer = n % k;
    for (size_t i = 0, start = shift; i < k; i++) {
        const uint64_t span = length + (i < longer);
        uint32_t random = (uint32_t)i;
        HASH(random, key);
        const size_t at = start + (size_t)((random >> 1) * span >> 31);
        positions[i] = (int64_t)(at < n ? at : at - n);
        start += span;
    }
}

/* The bytes of the unary code, when each position has `low` plain bytes. */
INLINE size_t unary_bytes(size_t n, size_t k, int low) { return (k + ((n - 1) >> 8 * low) + 7) / 8; }

/* The number of plain bytes a position that makes the code shortest. */
static int plain_bytes(size_t n, size_t k) {
    int best = 0;
    for (int low = 1; low <= 4; low++)
        if (k * (size_t)low + unary_bytes(n, k, low) < k * (size_t)best + unary_bytes(n, k, best))
            best = low;
    return best;
}

void hvdc_pack_positions(const int64_t *positions, size_t n, size_t k, uint8_t *out) {
    const int low = plain_bytes(n, k);
    uint8_t *high = out + k * (size_t)low;
    memset(high, 0, unary_bytes(n, k, low));
    for (size_t i = 0; i < k; i++) {
        const uint64_t at = (uint64_t)positions[i], bit = (at >> 8 * low) + i;
        for (int b = 0; b < low; b++) *out++ = (uint8_t)(at >> 8 * b);
        high[bit / 8] |= (uint8_t)(1u << bit % 8);
    }
}

int hvdc_unpack_positions(const uint8_t *in, size_t n, size_t k, int64_t *positions) {
    const int low = plain_bytes(n, k);
    const uint8_t *high = in + k * (size_t)low;
    const size_t bytes = unary_bytes(n, k, low);
    size_t found = 0;
    uint64_t least = 0;
    for (size_t byte = 0; byte < bytes; byte += 8) {
        uint64_t word = 0;
        memcpy(&word, high + byte, min_size(8, bytes - byte));
        for (; word; word &= word - 1) {
            if (found == k) return HVDC_CORRUPT;
            uint64_t at = (8 * byte + (size_t)__builtin_ctzll(word) - found) << 8 * low;
            for (int b = 0; b < low; b++) at |= (uint64_t)*in++ << 8 * b;
            if (at < least || at >= n) return HVDC_CORRUPT;
            least = at + 1;
            positions[found++] = (int64_t)at;
        }
    }
    return found == k ? 0 : HVDC_CORRUPT;
}
