// Storing a token, the drift guard and attention, with the sample's part in sample.h. Their twins specify them.
#include "sample.h"

enum { PART = 256, AHEAD = 6, LINE = 64 };  // positions a task; how many of them are asked for early; bytes

typedef struct {
    float top[G], total[G], weighted[G][E];
} Part;

static void check_drift(const Step *step, const Layer *layer, const Head *head, float limit) {
    float queries[G][D], risk = 0, (*anchor)[D] = (void *)(step->anchor + head->own * G * D);
    int64_t steps = step->steps[head->own];
    load_queries(layer, head, queries);
    EACH(member, G) {
        int64_t own = head->own * G + member;
        float now[D], sizes = product(queries[member], queries[member], D) + product(anchor[member], anchor[member], D);
        EACH(element, D) now[element] = queries[member][element] - anchor[member][element];
        float moved = product(now, now, D) / MAX(DRIFT_FLOOR, sizes), usual = step->usual_drift[own];
        usual += (moved - usual) / MIN(MAX(steps, 1), DRIFT_MEMORY);
        if (!steps) step->miss[own] = MISS_PRIOR, step->miss_count[own] = MISS_PRIOR_WEIGHT;
        risk += step->miss[own] * powf(moved / MAX(DRIFT_FLOOR, usual), DRIFT_POWER);
        step->usual_drift[own] = steps ? usual : 0;
    }
    if (step->recent_start[head->own] > step->sink + step->selected && sqrtf(risk / G) > limit)
        step->slow[head->index] = 1;
    if (step->slow[head->index] || !steps) memcpy(anchor, queries, sizeof queries);
}

// With a negative limit there is no guard.
void prepare(const Step *step, const Layer *layer, double drift_limit) {
    EACH(index, step->rows * step->heads) {
        Head head = head_at(step, index);
        if (head.length && layer->new_keys.data) {
            int64_t position = position_of(step, head.row, head.length - 1);
            void *key = within(layer->new_keys, head.row, head.head, 0);
            void *value = within(layer->new_values, head.row, head.head, 0);
            memmove(locate(layer, layer->keys, &head, position), key, D * sizeof(Element));
            memmove(locate(layer, layer->values, &head, position), value, E * sizeof(Element));
        }
        if (head.length && drift_limit >= 0) check_drift(step, layer, &head, drift_limit);
    }
}

enum Method { DENSE, FROM_KEYS, FROM_SKETCH };  // how a slow head selects

// A head reads its kept ranks, then those from here on. With 0 it keeps none.
static int64_t recent_start(const Step *step, const Head *head, enum Method method) {
    if (method == DENSE || !head->length || (head->is_slow && method == FROM_KEYS)) return 0;
    int64_t start = head->is_slow ? head->stop : step->recent_start[head->own];
    return start > step->sink + step->selected ? start : 0;
}

static int64_t count_read(const Step *step, const Head *head, int64_t start) {
    return start ? step->sink + count_selected(step, start) + head->length - start : head->length;
}

static inline void ask_for(const Element *line, int64_t count) {
    for (int64_t byte = 0; byte < count * (int64_t)sizeof(Element); byte += LINE)
        __builtin_prefetch((char *)line + byte, 0, 2);
}

static void attend_part(
    const Step *step, const Layer *layer, const Evidence *evidence, const Head *head, int64_t start, int64_t first,
    Part *part
) {
    int64_t kept = start ? step->sink + count_selected(step, start) : 0, own = head->own * step->kept_width + first;
    int64_t places = MIN(count_read(step, head, start) - first, PART), count = 0;
    const Element *keys[PART], *values[PART];
    float queries[G][D], logits[G][PART], boosts[PART], weighted[G][E] = {0};
    load_queries(layer, head, queries);
    EACH(place, places) {
        int64_t rank = first + place < kept ? step->kept[own + place] : start + first + place - kept;
        keys[count] = locate(layer, layer->keys, head, position_of(step, head->row, rank));
        values[count] = locate(layer, layer->values, head, position_of(step, head->row, rank));
        boosts[count] = step->boosts && first + place < kept ? step->boosts[own + place] : 0;
        count += boosts[count] > (float)LOWEST_LOGIT;  // or no draw filled the place
    }
    EACH(place, count) {
        ask_for(keys[MIN(place + AHEAD, count - 1)], D);
        ask_for(values[place], E);
        logits_of(layer, queries, keys[place], &logits[0][place], PART);
    }
    EACH(member, G) {
        EACH(place, count) logits[member][place] += boosts[place];
        if (evidence->logits && head->is_slow) {
            float *line = evidence->logits + (head->head * G + member) * evidence->size;
            memcpy(line + head->offset + first, logits[member], count * sizeof(float));
        }
        part->top[member] = largest(logits[member], count);
        part->total[member] = weigh(logits[member], count, part->top[member]);
    }
    EACH(place, count) EACH(member, G) {
#pragma omp simd
        EACH(element, E) weighted[member][element] += logits[member][place] * widened(values[place][element]);
    }
    memcpy(part->weighted, weighted, sizeof weighted);
}

static void merge(const Evidence *evidence, const Head *head, const Part *parts, int64_t count, float output[G][E]) {
    EACH(member, G) {
        float top = -INFINITY, total = 0, sum[E] = {0};
        EACH(number, count) top = MAX(parts[number].top[member], top);
        EACH(number, count) {
            float share = exponential(parts[number].top[member] - top);
            total += share * parts[number].total[member];
            EACH(element, E) sum[element] += share * parts[number].weighted[member][element];
        }
        EACH(element, E) output[member][element] = count ? sum[element] / total : 0;
        if (evidence->logits && head->is_slow) evidence->log_sums[head->index * G + member] = top + logf(total);
    }
}

// Returns 0 if there is no memory for the parts.
int attend(const Step *step, const Layer *layer, const Evidence *evidence, enum Method method, float (*output)[G][E]) {
    int64_t heads = step->rows * step->heads, most = 1;
    EACH(row, step->rows) most = MAX(most, divide_up(step->lengths[row], PART));
    Part *parts = malloc(heads * most * sizeof(Part));  // only those that are used take up pages
    if (!parts) return 0;
    IN_PARALLEL EACH(task, heads * most) {
        Head head = head_at(step, task / most);
        int64_t start = recent_start(step, &head, method), first = task % most * PART;
        if (first < count_read(step, &head, start))
            attend_part(step, layer, evidence, &head, start, first, parts + task);
    }
    EACH(index, heads) {
        Head head = head_at(step, index);
        int64_t count = divide_up(count_read(step, &head, recent_start(step, &head, method)), PART);
        merge(evidence, &head, parts + index * most, count, output[index]);
    }
    free(parts);
    return 1;
}
