/* outputs[rows, size] = inputs[rows, depth] @ weight[size, depth]', for a few rows. In fp32 with AVX2, or in bf16 with fp32
 * sums if it is built for AVX-512 BF16. The depth counts words of 32 bits, one number or two, and is divisible by 8.
 *
 * The weights are read once, where they lie, while the next ones are fetched. No thread shares a sum with another, so a
 * row's result depends neither on the number of threads nor on the other rows.
 */

#include <immintrin.h>

#define LANES 16 /* input rows at a time */

#ifdef __AVX512BF16__
#define TILE 8 /* weight rows at a time: enough sums to hide the latency of each */
#define WIDTH 16
#define ADD_PRODUCT(sum, word, vector) _mm512_dpbf16_ps(sum, (__m512bh)(vector), (__m512bh)_mm512_set1_ps(word))
#define ROUNDED(sum) ((__m128bh)_mm_cvtneps_pbh(_mm_set_ss(sum)))[0]
typedef __typeof__(ROUNDED(0)) Number;
#else
#define TILE 6 /* with two vectors each, their sums fill AVX2's registers */
#define WIDTH 8
#define ADD_PRODUCT(sum, word, vector) ((sum) + (word) * (vector))
#define ROUNDED(sum) (sum)
typedef float Number;
#endif

#define PARTS (LANES / WIDTH)
typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4)));

static void tile(const float *weight, long count, const Vector *panel, long depth, float result[TILE][LANES]) {
    const float *from[TILE], *ahead = weight + TILE * depth;
    Vector sums[TILE][PARTS] = {0};
    for (int i = 0; i < TILE; i++) from[i] = weight + (i < count ? i : 0) * depth;
    for (long k = 0; k < depth; k += 8) {
        for (int line = 0; line < TILE / 2; line++) __builtin_prefetch(ahead + k * TILE + 16 * line, 0, 0);
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++)
            for (int i = 0; i < TILE; i++)
                for (int part = 0; part < PARTS; part++)
                    sums[i][part] = ADD_PRODUCT(sums[i][part], from[i][k + j], panel[PARTS * (k + j) + part]);
    }
    for (int i = 0; i < TILE; i++)
        for (int part = 0; part < PARTS; part++) ((Vector *)result[i])[part] = sums[i][part];
}

/* `panels` is room for the inputs, transposed LANES rows at a time. */
void linear(const float *inputs, const float *weight, Number *outputs, float *panels, long rows, long size, long depth,
            int threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long k = 0; k < depth; k++)
            for (long start = 0; start < rows; start += LANES)
                for (long lane = 0; lane < LANES; lane++)
                    panels[start * depth + k * LANES + lane] = start + lane < rows ? inputs[(start + lane) * depth + k] : 0;
#pragma omp for schedule(guided, 8) nowait
        for (long first = 0; first < size; first += TILE)
            for (long start = 0; start < rows; start += LANES) {
                float result[TILE][LANES];
                tile(weight + first * depth, size - first, (const Vector *)(panels + start * depth), depth, result);
                for (long lane = 0; lane < LANES && start + lane < rows; lane++)
                    for (long i = 0; i < TILE && first + i < size; i++)
                        outputs[(start + lane) * size + first + i] = ROUNDED(result[i][lane]);
            }
    }
}
