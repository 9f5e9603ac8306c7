// The scan query, the scan and the draw. Their references specify them.
#include "view.h"

enum { CODE_BYTES = SIZE * BITS / 8, CENTRE_WIDTH = MAX(1, SIZE / BLOCK), TERMS = 2 + PROBE_PARTS, RUN = 4 * BLOCK };

typedef struct {
    Stored codes, scales, centres, hashes;
    int8_t *query;
    float *terms, *offsets;
    uint16_t *weights;
    int32_t *drawn;
    float *log_weights;
    _Float16 *rotation;
    int64_t *reads;
    float *balance;
    int64_t width, blocks;
} Scratch;

static int has_changed(const Step *step, const Layer *layer, const Scratch *scratch, const Head *head) {
    int differing = 0;
    EACH(block, step->sketched[head->row]) {
        int64_t logical = block * BLOCK + head->length * CHECK_STRIDE % BLOCK;
        const Element *key = locate(layer, layer->keys, head, position_of(step, head->row, logical));
        uint32_t sum = 0;
        EACH(element, D) {
            uint32_t bits = as_bits(widened(key[element]));
            sum += (bits ^ bits >> 15) * (uint32_t)((2 * element + 1) * HASH_MIXER);
        }
        differing |= sum >> 16 != *(uint16_t *)locate(layer, scratch->hashes, head, logical);
    }
    return differing;
}

// How many fast heads have candidates that are not yet in the sketch, or no longer.
int unsketched(const Step *step, const Layer *layer, const Scratch *scratch) {
    int count = 0;
    EACH(index, step->rows * step->heads) {
        Head head = head_at(step, index);
        if (!head.is_fast) continue;
        int is_behind = (int64_t)step->sketched[head.row] * BLOCK < head.stop;
        count += is_behind || (scratch->hashes.data && has_changed(step, layer, scratch, &head));
    }
    return count;
}

static void probe(const Step *step, const Layer *layer, const Head *head, float queries[G][D], float sums[][G]) {
    int64_t count = head->stop - head->start, spread = (PROBE_PARTS - 1) * PROBES_A_PART;
    EACH(part, PROBE_PARTS) {
        float logits[G][PROBES_A_PART];
        EACH(place, PROBES_A_PART) {
            int64_t newest = head->length - 1 - PROBES_A_PART + place;
            int64_t anchor = place < MIN(step->sink, MOST_SINK_PROBES) ? place : newest;
            int64_t logical = part ? head->start + ((part - 1) * PROBES_A_PART + place) * count / spread : anchor;
            const Element *key = locate(layer, layer->keys, head, position_of(step, head->row, logical));
            logits_of(layer, queries, key, &logits[0][place], PROBES_A_PART);
        }
        EACH(member, G) {
            float top = largest(logits[member], PROBES_A_PART), others = weigh(logits[member], PROBES_A_PART, top) - 1;
            sums[part][member] = top + logf(1 + others * (part ? (float)count / spread : 1));
        }
    }
}

static void prepare_head(const Step *step, const Layer *layer, const Scratch *scratch, const Head *head) {
    float queries[G][D], spreads[G], (*terms)[G] = (void *)(scratch->terms + head->index * TERMS * G);
    load_queries(layer, head, queries);
    const float *balance = scratch->balance + (scratch->hashes.data ? head->index : head->head) * D;
    EACH(member, G) {
        float balanced[D], rotated[SIZE] = {0}, sum = 0;
        EACH(element, D) balanced[element] = queries[member][element] * balance[element];
        spreads[member] = MAX(SPREAD_FLOOR, sqrtf(product(balanced, balanced, D) / SIZE));
        EACH(element, D) {
            float own = (_Float16)(balanced[element] / spreads[member]);
            const uint16_t *signs = (uint16_t *)scratch->rotation + element * SIZE;
            EACH(column, SIZE) rotated[column] += signs[column] >> 15 ? -own : own;
        }
        EACH(column, SIZE) {
            float level = fminf(fmaxf(floorf(rotated[column] * (QUERY_LEVELS / sqrtf(SIZE)) + 0.5f), -127), 127);
            scratch->query[(head->index * G + member) * SIZE + column] = level;
            sum += level * (column < SIZE - CODE_BYTES ? 0.5f - (1 << (BITS - 1)) : 0.5f);
        }
        terms[0][member] = spreads[member] * layer->scale / QUERY_LEVELS, terms[1][member] = terms[0][member] * sum;
    }
    probe(step, layer, head, queries, terms + 2);
    EACH(block, divide_up(head->stop, BLOCK)) {
        float centre[D], *offsets = scratch->offsets + (head->head * scratch->blocks + head->offset / BLOCK + block) * G;
        EACH(element, D) {
            const Element *share = locate(layer, scratch->centres, head, block * BLOCK + element / CENTRE_WIDTH);
            centre[element] = widened(share[element % CENTRE_WIDTH]);
        }
        EACH(member, G) offsets[member] = product(centre, queries[member], D) * layer->scale;
    }
}

void make_scan_query(const Step *step, const Layer *layer, const Scratch *scratch) {
    IN_PARALLEL EACH(index, step->rows * step->heads) {
        Head head = head_at(step, index);
        if (head.is_fast) prepare_head(step, layer, scratch, &head);
    }
}

// Each lane has a position, so no sum crosses lanes.
static void products_of(const Layer *layer, const Scratch *scratch, const Head *head, float queries[G][SIZE], int64_t first,
                        Floats products[G], Floats *scales) {
    Integers words[CODE_BYTES / 4];
    EACH(lane, LANES) {
        const int32_t *codes = locate(layer, scratch->codes, head, first + lane);
        EACH(word, CODE_BYTES / 4) words[word][lane] = codes[word];
        (*scales)[lane] = as_float((uint32_t)*(uint16_t *)locate(layer, scratch->scales, head, first + lane) << 16);
    }
    Floats sums[G][2] = {0};  // two, since each addition waits for the last
    EACH(word, CODE_BYTES / 4) {
#pragma GCC unroll 16
        EACH(field, 32 / BITS) {
            int plane = field % (8 / BITS), element = plane * CODE_BYTES + word * 4 + field / (8 / BITS);
            int sign = plane == 8 / BITS - 1 ? 1 << (BITS - 1) : 0;
            Integers bits = words[word] >> (int)(field * BITS) & ((1 << BITS) - 1);
            Floats levels = __builtin_convertvector((bits ^ sign) - sign, Floats);
            EACH(member, G) sums[member][field % 2] += levels * queries[member][element];
        }
    }
    EACH(member, G) products[member] = sums[member][0] + sums[member][1];
}

static void scan_run(const Layer *layer, const Scratch *scratch, const Head *head, int64_t first) {
    float queries[G][SIZE], log_sums[G], best[RUN], (*terms)[G] = (void *)(scratch->terms + head->index * TERMS * G);
    int64_t count = MIN(head->stop - first, RUN), own = head->head * scratch->blocks * BLOCK + head->offset + first;
    EACH(member, G) {
        float parts[PROBE_PARTS];
        EACH(element, SIZE) queries[member][element] = scratch->query[(head->index * G + member) * SIZE + element];
        EACH(part, PROBE_PARTS) parts[part] = terms[2 + part][member];
        float top = largest(parts, PROBE_PARTS);
        log_sums[member] = top + logf(weigh(parts, PROBE_PARTS, top));
    }
    EACH(place, RUN) best[place] = -INFINITY;
    for (int64_t place = 0; place < count; place += LANES) {  // the last block is sketched whole
        Floats products[G], scales = {0};
        products_of(layer, scratch, head, queries, first + place, products, &scales);
        EACH(member, G) {
            float offset = scratch->offsets[(own + place) / BLOCK * G + member] - log_sums[member], logits[LANES];
            Floats estimates = (products[member] * terms[0][member] + terms[1][member]) * scales + offset;
            memcpy(logits, &estimates, sizeof logits);
#pragma omp simd
            EACH(lane, LANES) best[place + lane] = MAX(logits[lane], best[place + lane]);
        }
    }
    uint16_t *weights = scratch->weights + own;
#pragma omp simd
    EACH(place, count) {
        float exponent = best[place] * (float)(TEMPERING * M_LOG2E);
        exponent = exponent > LOG2_WEIGHTS_0 ? MIN(exponent, LOG2_WEIGHTS_1) : LOG2_WEIGHTS_0;  // NaN too
        weights[place] = as_bits(power_of_2(exponent)) >> 16;
    }
    EACH(place, MIN(head->start - first, count)) weights[place] = 0;
}

static int64_t longest_stop(const Step *step) {
    int64_t most = 1;
    EACH(row, step->rows) most = MAX(most, step->lengths[row] - step->recent);
    return most;
}

void scan(const Step *step, const Layer *layer, const Scratch *scratch) {
    int64_t runs = divide_up(longest_stop(step), RUN);
    IN_PARALLEL EACH(task, step->rows * step->heads * runs) {
        Head head = head_at(step, task / runs);
        if (head.is_fast && task % runs * RUN < head.stop) scan_run(layer, scratch, &head, task % runs * RUN);
    }
}

static uint32_t mixed(uint32_t bits, uint32_t part) {
    bits = (bits ^ part) * MIXERS_0;
    bits = (bits ^ bits >> 15) * MIXERS_1;
    return bits ^ bits >> 15;
}

static float factor_for(const float *weights, int64_t count, int64_t draws) {
    float budget = MAX(draws - SLACK, 0), sum = 0;
#pragma omp simd reduction(+ : sum)
    EACH(entry, count) sum += weights[entry];
    float factor = budget / MAX(sum, WEIGHT_FLOOR);
    EACH(round, LEVELLING_ROUNDS) {
        int64_t both = 0, unit = 2 * DRAW_BOUND * LEVELLING_UNITS;
        EACH(thread, count / PER_THREAD) {
            float own = 0;
#pragma omp simd reduction(+ : own)
            EACH(entry, PER_THREAD) {
                float chance = weights[thread * PER_THREAD + entry] * factor;
                own += chance >= 1 ? 2 * DRAW_BOUND : chance;
            }
            both += (int64_t)ceilf(own * LEVELLING_UNITS);
        }
        factor *= MAX(budget - both / unit, 0) * LEVELLING_UNITS / MAX(both % unit, 1);
        factor = MIN(factor, 1 / WEIGHT_FLOOR);
    }
    return factor;
}

// The draws of a head whose candidates end at `stop`.
static int64_t count_selected(const Step *step, int64_t stop) {
    int64_t rate = MIN(divide_up(step->selected, STEADY_STRATA), STRATUM / 2);
    return MAX(step->selected, rate * divide_up(stop, STRATUM));
}

// Returns how many places need not be read.
static int draw_stratum(const Step *step, const Scratch *scratch, const Head *head, int number, int strata, float most) {
    int64_t selected = count_selected(step, head->stop);
    int64_t share = selected / strata, extra = selected % strata, draws = share + (number < extra);
    int64_t first = head->index * scratch->width + number * share + MIN(number, extra);
    int64_t count = divide_up(head->stop, strata * GRANULE) * GRANULE, drawn = 0;
    const uint16_t *halves = scratch->weights + head->head * scratch->blocks * BLOCK + head->offset;
    float weights[STRATUM];
    int32_t chances[STRATUM];
    memset(weights, 0, count * sizeof(float));
    EACH(granule, count / GRANULE) {
        int64_t logical = (granule * strata + number) * GRANULE, live = MIN(head->stop - logical, GRANULE);
        EACH(entry, live) weights[granule * GRANULE + entry] = as_float((uint32_t)halves[logical + entry] << 16);
    }
    float factor = factor_for(weights, count, draws);
    EACH(entry, count) chances[entry] = ceilf(MIN(weights[entry] * MIN(factor, most), 1) * CERTAIN);
    uint32_t end = mixed(mixed(0, head->length), number) % CERTAIN;
    // Each place is written until a draw takes it, which spares a branch that no processor could predict.
    int32_t entries[DRAW_BOUND + 1];
    EACH(entry, count) entries[drawn] = entry, end += chances[entry], drawn = MIN((int64_t)(end / CERTAIN), draws);
    EACH(place, draws) {
        int32_t entry = place < drawn ? entries[place] : 0;
        scratch->drawn[first + place] = place < drawn ? (entry / GRANULE * strata + number) * GRANULE + entry % GRANULE : 0;
        scratch->log_weights[first + place] = place < drawn ? logf((float)CERTAIN / chances[entry]) : LOWEST_LOGIT;
    }
    return factor > most ? MAX(draws - MAX(drawn, 1), 0) : 0;
}

void draw(const Step *step, const Scratch *scratch, double most_factor) {
    enum { TASKS = 8 };  // a head
    IN_PARALLEL EACH(task, step->rows * step->heads * TASKS) {
        Head head = head_at(step, task / TASKS);
        int64_t draws = head.stop <= SHORT_ROW ? SHORT_DRAWS : MOST_DRAWS;
        int64_t selected = MIN(count_selected(step, head.stop), head.stop);
        int64_t strata = MAX(divide_up(head.stop, STRATUM), divide_up(selected, draws));
        for (int64_t number = task % TASKS; head.is_fast && number < strata; number += TASKS) {
            int spared = draw_stratum(step, scratch, &head, number, strata, most_factor);
            __atomic_sub_fetch(scratch->reads, spared, __ATOMIC_RELAXED);
        }
    }
}
