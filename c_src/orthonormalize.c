/* Gram-Schmidt in one fixed order. Every rank runs it on the same mean and must get the same
 * bits, which LAPACK does not promise across processors and thread counts. */
#include "internal.h"

static double dot(const float *a, const float *b, size_t n) {
    double part[4] = {0};
    size_t i = 0;
    for (; i + 4 <= n; i += 4)
        for (size_t k = 0; k < 4; k++) part[k] += (double)a[i + k] * b[i + k];
    for (; i < n; i++) part[0] += (double)a[i] * b[i];
    return (part[0] + part[2]) + (part[1] + part[3]);
}

void hvdc_orthonormalize(float *rows, size_t count, size_t length) {
    const uint64_t saved = hvdc_enter_ieee();
    for (size_t r = 0; r < count; r++) {
        float *row = rows + r * length;
        const double before = dot(row, row, length);
        /* The second sweep removes what rounding left of the first. */
        for (int sweep = 0; sweep < 2; sweep++)
            for (const float *done = rows; done < row; done += length) {
                const float along = (float)dot(row, done, length);
                for (size_t i = 0; i < length; i++) row[i] -= along * done[i];
            }
        const double after = dot(row, row, length);
        /* Less than 1e-6 of the row's length is rounding noise. A NaN fails the test and stays. */
        const double scale = after <= 1e-12 * before ? 0 : 1 / sqrt(after);
        for (size_t i = 0; i < length; i++) row[i] = (float)(row[i] * scale);
    }
    hvdc_leave_ieee(saved);
}
