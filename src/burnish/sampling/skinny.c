/* outputs[rows, size] = inputs[rows, depth] @ weight[size, depth]', in fp32, for a few rows and a depth divisible by 8.
 *
 * The weights are read once, where they lie, while the next ones are fetched. No thread shares a sum with another, so a
 * row's result depends neither on the number of threads nor on the other rows.
 */

#define TILE 6   /* weight rows at a time: with two vectors each, their sums fill AVX2's registers */
#define LANES 16 /* input rows at a time */

typedef float Vector __attribute__((vector_size(32), aligned(4)));

static void tile(const float *weight, long count, const Vector *panel, long depth, float result[TILE][LANES]) {
    const float *from[TILE], *ahead = weight + TILE * depth;
    Vector sums[TILE][2] = {0};
    for (int i = 0; i < TILE; i++) from[i] = weight + (i < count ? i : 0) * depth;
    for (long k = 0; k < depth; k += 8) {
        for (int line = 0; line < 3; line++) __builtin_prefetch(ahead + k * TILE + 16 * line, 0, 0);
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++)
            for (int i = 0; i < TILE; i++) {
                sums[i][0] += from[i][k + j] * panel[2 * (k + j)];
                sums[i][1] += from[i][k + j] * panel[2 * (k + j) + 1];
            }
    }
    for (int i = 0; i < TILE; i++) *(Vector *)result[i] = sums[i][0], *(Vector *)(result[i] + 8) = sums[i][1];
}

/* `panels` is room for the inputs, transposed LANES rows at a time. */
void linear(const float *inputs, const float *weight, float *outputs, float *panels, long rows, long size, long depth,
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
                        outputs[(start + lane) * size + first + i] = result[i][lane];
            }
    }
}
