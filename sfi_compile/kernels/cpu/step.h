// What all the C knows of a step. launch.py packs each struct, in this order, with eight bytes a field.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH(index, count) for (int64_t index = 0; index < (count); index++)
#define IN_PARALLEL _Pragma("omp parallel for schedule(dynamic) num_threads(step->threads)")

typedef struct {
    int32_t *lengths, *firsts, *positions;
    int64_t width, rows, heads, threads;
    int32_t *selects, *offsets, *sketched;  // these and the budget are 0 in a dense step
    int64_t sink, recent, selected;
} Step;

// One of a step's heads. Its candidates run from `start` to `stop`.
typedef struct {
    int64_t index, row, head, length, start, stop, offset;
    int is_fast;
} Head;

static inline Head head_at(const Step *step, int64_t index) {
    int64_t row = index / step->heads, length = step->lengths[row], stop = MAX(length - step->recent, 0);
    int is_fast = step->selects && step->selects[row];
    int64_t offset = is_fast ? (int64_t)step->offsets[row] * BLOCK : 0;
    return (Head){index, row, index % step->heads, length, MIN(step->sink, stop), stop, offset, is_fast};
}

static inline int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

static inline float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

// A compiler can vectorise this, but not the library's. It gives 0 where products would become subnormal, and slow.
static inline float power_of_2(float exponent) {
    float shifted = exponent + 12582912.0f, x = (exponent - (shifted - 12582912.0f)) * (float)M_LN2;
    float series = 1 + x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f))))));
    return exponent < -101 ? 0 : series * as_float((as_bits(shifted) + 127) << 23);
}

static inline float exponential(float exponent) { return power_of_2(exponent * (float)M_LOG2E); }

static inline float largest(const float *values, int64_t count) {
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    EACH(place, count) top = MAX(values[place], top);
    return top;
}

// Replaces the logits by their weights beside `top`, and returns the sum.
static inline float weigh(float *logits, int64_t count, float top) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    EACH(place, count) total += logits[place] = exponential(logits[place] - top);
    return total;
}
