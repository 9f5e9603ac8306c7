// The classic Selector: the guard's record of misses, look-ahead scores and top-K. Their twins specify them.
#include "step.h"

static inline const float *logits_in(const Evidence *evidence, const Head *head, int64_t member) {
    return evidence->logits + (head->head * evidence->group + member) * evidence->size + head->offset;
}

void note_misses(const Step *step, const Evidence *evidence) {
    IN_PARALLEL EACH(task, step->rows * step->heads * evidence->group) {
        Head head = head_at(step, task / evidence->group);
        int64_t most_kept = step->sink + step->selected, own = head.own * evidence->group + task % evidence->group;
        if (!head.is_slow || !step->steps[head.own] || step->recent_start[head.own] <= most_kept) continue;
        const float *logits = logits_in(evidence, &head, task % evidence->group), log_sum = evidence->log_sums[task];
        const int32_t *kept = step->kept + head.own * step->kept_width;
        int64_t older = step->recent_start[head.own];
        double missed = 0;
#pragma omp simd reduction(+ : missed)
        EACH(rank, older) missed += exponential(2 * (logits[rank] - log_sum));
        EACH(place, most_kept) {
            if (kept[place] || !place) missed -= exponential(2 * (logits[kept[place]] - log_sum));  // unless unfilled
        }
        step->miss_count[own] = MIN(step->miss_count[own] + 1, MISS_MEMORY);
        step->miss[own] += (MAX(missed, 0) - step->miss[own]) / step->miss_count[own];
    }
}

void lookahead_scores(
    const Step *step, const Evidence *evidence, float *all_scores, double penalty, double decay, double recency
) {
    IN_PARALLEL EACH(index, step->rows * step->heads) {
        Head head = head_at(step, index);
        const float *log_sums = evidence->log_sums + index * evidence->group;
        float *scores = all_scores + head.head * evidence->size + head.offset;
        double best = -INFINITY;
        for (int64_t first = head.start; head.is_slow && first < head.stop; first += BLOCK) {
            int64_t count = MIN(head.stop - first, BLOCK);
            float tops[BLOCK], totals[BLOCK] = {0};
            EACH(place, count) tops[place] = LOWEST_LOGIT;
            EACH(member, evidence->group) {
                const float *logits = logits_in(evidence, &head, member) + first;
                EACH(place, count) tops[place] = MAX(logits[place] - log_sums[member], tops[place]);
            }
            EACH(member, evidence->group) {
                const float *logits = logits_in(evidence, &head, member) + first;
                EACH(place, count) totals[place] += exponential(logits[place] - log_sums[member] - tops[place]);
            }
            EACH(place, count) {
                float mass = tops[place] + logf(totals[place]), distance = head.length - 1 - first - place;
                best = MAX(best - decay, mass);
                scores[first - head.start + place] = MAX(best - penalty, mass) - recency * logf(distance);
            }
        }
    }
}

// An integer that sorts as the score does, with NaN last and both zeros alike.
static inline uint32_t in_order(float score) {
    uint32_t bits = as_bits(score != score ? INFINITY : score + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

static int64_t count_from(const float *scores, int64_t count, uint32_t least) {
    int32_t found = 0;
    EACH(place, count) found += in_order(scores[place]) >= least;
    return found;
}

void top_k(const Step *step, const float *all_scores, int64_t size) {
    IN_PARALLEL EACH(index, step->rows * step->heads) {
        Head head = head_at(step, index);
        int64_t count = head.stop - head.start, wanted = MIN(count, step->selected);
        if (!head.is_slow || !wanted) continue;
        const float *scores = all_scores + head.head * size + head.offset;
        uint32_t least = 0;
        for (uint32_t bit = 1u << 31; bit; bit >>= 1)
            least |= count_from(scores, count, least | bit) >= wanted ? bit : 0;
        int64_t older_ties = count_from(scores, count, least) - wanted;  // which give way
        int32_t *kept = step->kept + head.own * step->kept_width + head.start;
        EACH(place, count) {
            uint32_t key = in_order(scores[place]);
            if (key > least || (key == least && older_ties-- <= 0)) *kept++ = head.start + place;
        }
    }
}
