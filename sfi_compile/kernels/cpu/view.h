// How the C reaches one layer's query, K, V and sketch.
#include "step.h"

#ifdef BFLOAT16
typedef uint16_t Element;
static inline float widened(Element element) { return as_float((uint32_t)element << 16); }
#else
#ifdef FLOAT16
typedef _Float16 Element;
#else
typedef float Element;
#endif
static inline float widened(Element element) { return element; }
#endif

// Strides are in bytes, and a position's elements are adjacent.
typedef struct {
    char *data;
    int64_t block, head, position;
} Stored;

typedef struct {
    Stored query, keys, values, new_keys, new_values;
    int32_t *pages;
    int64_t pages_stride, page;
    double scale;
} Layer;

static inline int64_t position_of(const Step *step, int64_t row, int64_t logical) {
    int64_t first = step->firsts ? step->firsts[row] : 0;
    return first < 0 ? step->positions[row * step->width + logical] : first + logical;
}

static inline void *within(Stored stored, int64_t block, int64_t head, int64_t position) {
    return stored.data + block * stored.block + head * stored.head + position * stored.position;
}

static inline void *locate(const Layer *layer, Stored stored, const Head *head, uint32_t position) {
    if (!layer->pages) return within(stored, head->row, head->head, position);
    uint32_t page = layer->page;
    return within(stored, layer->pages[head->row * layer->pages_stride + position / page], head->head, position % page);
}

static inline void load_queries(const Layer *layer, const Head *head, float queries[G][D]) {
    EACH(member, G) {
        const Element *source = within(layer->query, head->row, head->head * G + member, 0);
        EACH(element, D) queries[member][element] = widened(source[element]);
    }
}

enum { LANES = 16 };
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

static inline float product(const float *left, const float *right, int64_t count) {
    Floats sums = {0}, own[2];
    float rest = 0;
    EACH(start, count / LANES) {
        memcpy(own, left + start * LANES, sizeof sums), memcpy(own + 1, right + start * LANES, sizeof sums);
        sums += own[0] * own[1];
    }
    EACH(element, count % LANES) rest += left[count - 1 - element] * right[count - 1 - element];
    __auto_type half = __builtin_shufflevector(sums, sums, 0, 1, 2, 3, 4, 5, 6, 7);
    half += __builtin_shufflevector(sums, sums, 8, 9, 10, 11, 12, 13, 14, 15);
    __auto_type quarter = __builtin_shufflevector(half, half, 0, 1, 2, 3);
    quarter += __builtin_shufflevector(half, half, 4, 5, 6, 7);
    quarter += __builtin_shufflevector(quarter, quarter, 2, 3, 0, 1);
    return quarter[0] + quarter[1] + (count % LANES ? rest : 0);
}

// Each query head's logit goes to its own line of `logits`, which are `stride` apart.
static inline void logits_of(const Layer *layer, float queries[G][D], const Element *key, float *logits, int stride) {
    float wide[D];
    EACH(element, D) wide[element] = widened(key[element]);
    EACH(member, G) logits[member * stride] = product(queries[member], wide, D) * (float)layer->scale;
}
