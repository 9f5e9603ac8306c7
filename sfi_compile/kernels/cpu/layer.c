// Storing a token and attention, with the sample's part in sample.h. Their references specify them.
#include "sample.h"

enum { SPLIT = 256, AHEAD = 6, LINE = 64 };  // positions a task; how many of them are asked for early; bytes

typedef struct {
    float top[G], total[G], weighted[G][E];
} Partial;

void store_kv(const Step *step, const Layer *layer) {
    EACH(index, step->rows * step->heads) {
        Head head = head_at(step, index);
        if (head.length && layer->new_keys.data) {
            int64_t position = position_of(step, head.row, head.length - 1);
            void *key = within(layer->new_keys, head.row, head.head, 0);
            void *value = within(layer->new_values, head.row, head.head, 0);
            memmove(locate(layer, layer->keys, &head, position), key, D * sizeof(Element));
            memmove(locate(layer, layer->values, &head, position), value, E * sizeof(Element));
        }
    }
}

static int64_t count_read(const Step *step, const Head *head) {
    return head->is_fast ? count_selected(step, head->stop) + step->sink + step->recent : head->length;
}

static inline void ask_for(const Element *line, int64_t count) {
    for (int64_t byte = 0; byte < count * (int64_t)sizeof(Element); byte += LINE)
        __builtin_prefetch((char *)line + byte, 0, 2);
}

// A fast head reads its draws, then its sink, then its recent positions.
static void attend_split(
    const Step *step, const Layer *layer, const Scratch *scratch, const Head *head, int64_t first, Partial *partial
) {
    int64_t draws = head->is_fast ? count_selected(step, head->stop) : 0, all = count_read(step, head), count = 0;
    const Element *keys[SPLIT], *values[SPLIT];
    float queries[G][D], logits[G][SPLIT], log_weights[SPLIT], weighted[G][E] = {0};
    load_queries(layer, head, queries);
    for (int64_t place = first; place < MIN(first + SPLIT, all); place++) {
        int64_t logical = place - draws < step->sink ? place - draws : place + head->length - all;
        if (place < draws) logical = scratch->drawn[head->index * scratch->width + place];
        keys[count] = locate(layer, layer->keys, head, position_of(step, head->row, logical));
        values[count] = locate(layer, layer->values, head, position_of(step, head->row, logical));
        log_weights[count] = place < draws ? scratch->log_weights[head->index * scratch->width + place] : 0;
        count += log_weights[count] > (float)LOWEST_LOGIT;  // or no draw filled the place
    }
    EACH(place, count) {
        ask_for(keys[MIN(place + AHEAD, count - 1)], D);
        ask_for(values[place], E);
        logits_of(layer, queries, keys[place], &logits[0][place], SPLIT);
    }
    EACH(member, G) {
        EACH(place, count) logits[member][place] += log_weights[place];
        partial->top[member] = largest(logits[member], count);
        partial->total[member] = weigh(logits[member], count, partial->top[member]);
    }
    EACH(place, count) EACH(member, G) {
#pragma omp simd
        EACH(element, E) weighted[member][element] += logits[member][place] * widened(values[place][element]);
    }
    memcpy(partial->weighted, weighted, sizeof weighted);
}

static void merge(const Partial *partials, int64_t count, float output[G][E]) {
    EACH(member, G) {
        float top = -INFINITY, total = 0, sum[E] = {0};
        EACH(number, count) top = MAX(partials[number].top[member], top);
        EACH(number, count) {
            float share = exponential(partials[number].top[member] - top);
            total += share * partials[number].total[member];
            EACH(element, E) sum[element] += share * partials[number].weighted[member][element];
        }
        EACH(element, E) output[member][element] = count ? sum[element] / total : 0;
    }
}

// Returns 0 if there is no memory for the partials.
int attend(const Step *step, const Layer *layer, const Scratch *scratch, float (*output)[G][E]) {
    int64_t heads = step->rows * step->heads, most = 1;
    EACH(row, step->rows) most = MAX(most, divide_up(step->lengths[row], SPLIT));
    Partial *partials = malloc(heads * most * sizeof(Partial));  // only those that are used take up pages
    if (!partials) return 0;
    IN_PARALLEL EACH(task, heads * most) {
        Head head = head_at(step, task / most);
        int64_t first = task % most * SPLIT;
        if (first < count_read(step, &head)) attend_split(step, layer, scratch, &head, first, partials + task);
    }
    EACH(index, heads) {
        Head head = head_at(step, index);
        int64_t count = divide_up(count_read(step, &head), SPLIT);
        merge(partials + index * most, count, output[index]);
    }
    free(partials);
    return 1;
}
