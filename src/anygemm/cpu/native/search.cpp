#include "search.h"

#include <sched.h>

#include <algorithm>
#include <functional>

namespace anygemm {
namespace {

using std::int32_t, std::int64_t, std::uint32_t, std::uint64_t;

constexpr Index chunk = 256, run = 32;
constexpr uint32_t sign_bit = 0x80000000;

// Makes negative floats order as integers do. It is its own inverse.
int32_t mirror_negatives(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

// Adding zero turns -0 into 0. The rank of NaN is the lowest, and mirrors back to a NaN.
int32_t float_rank(float score) {
    return choose(score == score, mirror_negatives(bit_cast<int32_t>(score + 0.0f)), sign_bit);
}

// A larger key is better, and no row's key is zero.
uint64_t key_of(int32_t rank, Index row) { return uint64_t(rank ^ sign_bit) << 32 | ~uint32_t(row); }
int32_t rank_in(uint64_t key) { return uint32_t(key >> 32) ^ sign_bit; }
Index row_in(uint64_t key) { return ~uint32_t(key); }

void write_index(const Search& search, Byte* indices, Index at, int64_t index) {
    std::memcpy(indices + at * search.index_bytes, &index, search.index_bytes);
}

void write_match(const Search& search, Index at, int32_t rank, Index row) {
    const int32_t score = search.has_float_scores            ? mirror_negatives(rank)
                          : search.metric == Metric::hamming ? ~rank
                                                             : rank;
    std::memcpy(search.scores + at * sizeof score, &score, sizeof score);
    write_index(search, search.indices, at, row + search.index_base);
}

template <class Rank>
bool any_reaches(int64_t least, Index first, Index end, const Rank& rank) {
    if (least <= INT32_MIN || least > INT32_MAX) return least < 0;
    const int32_t below = int32_t(least - 1);
    int32_t found = 0;
#pragma GCC unroll 4
    for (Index j = first; j < end; ++j) found |= -int32_t(rank(j) > below);
    return found;
}

// One query's best keys, with the worst of them at the root. The root only improves, so it is read without the lock.
class Best {
public:
    Best(const Search& search, Index query)
        : lock_(search.lists + (query - search.first_query) * search.list_stride), heap_(lock_ + 1), k_(search.k) {}

    // What a row from this one on needs. A tie is not enough after the root's row, which keeps equal rows cheap.
    int64_t least_rank(Index row) const {
        const uint64_t worst = __atomic_load_n(heap_, __ATOMIC_RELAXED);
        return int64_t(rank_in(worst)) + (row > row_in(worst));
    }

    template <class Rank>
    void take(Index row, Index first, Index end, const Rank& rank) const {
        while (__atomic_exchange_n(lock_, 1, __ATOMIC_ACQUIRE)) {
            for (int spins = 0; __atomic_load_n(lock_, __ATOMIC_RELAXED); ++spins) {
                if (spins > 10'000) sched_yield();  // The holder may have lost its core.
            }
        }
        for (Index j = first; j < end; ++j) {
            if (const uint64_t key = key_of(rank(j), row + j); key > heap_[0]) replace_worst(key);
        }
        __atomic_store_n(lock_, 0, __ATOMIC_RELEASE);
    }

    const uint64_t* sorted() const {
        std::sort(heap_, heap_ + k_, std::greater<>());
        return heap_;
    }

private:
    void replace_worst(uint64_t key) const {
        Index hole = 0;
        for (Index child = 1; child < k_; hole = child, child = 2 * hole + 1) {
            child += child + 1 < k_ && heap_[child + 1] < heap_[child];
            if (heap_[child] > key) break;
            __atomic_store_n(heap_ + hole, heap_[child], __ATOMIC_RELAXED);
        }
        __atomic_store_n(heap_ + hole, key, __ATOMIC_RELAXED);
    }

    uint64_t *lock_, *heap_;
    Index k_;
};

template <class Rank>
void keep_best(const Search& search, Index query, Index row, Index count, const Rank& rank) {
    const Best best(search, query);
    if (!any_reaches(best.least_rank(row), 0, count, rank)) return;
    for (Index first = 0; first < count; first += run) {
        const Index end = std::min(first + run, count);
        if (any_reaches(best.least_rank(row + first), first, end, rank)) best.take(row, first, end, rank);
    }
}

template <class Rank>
void keep_matches(const Search& search, Index query, Index row, Index count, const Rank& rank) {
    if (!any_reaches(search.least_rank, 0, count, rank)) return;
    Index matches[chunk], found = 0;
    for (Index j = 0; j < count; ++j) matches[found] = j, found += rank(j) >= search.least_rank;
    const Index first = __atomic_fetch_add(search.match_count, found, __ATOMIC_RELAXED);
    for (Index i = 0; i < std::min(found, search.capacity - first); ++i) {
        write_match(search, first + i, rank(matches[i]), row + matches[i]);
        write_index(search, search.query_indices, first + i, query);
    }
}

template <class Rank>
void keep(const Search& search, Index query, Index row, Index count, const Rank& rank) {
    search.k ? keep_best(search, query, row, count, rank) : keep_matches(search, query, row, count, rank);
}

}  // namespace

template <class Sum>
void Search::offer(Index query, Index row, Index count, const Sum* sums) const {
    for (; count > 0; count -= chunk, row += chunk, sums += chunk) {
        const Index size = std::min(chunk, count);
        if constexpr (std::is_same_v<Sum, float>) {
            keep(*this, query, row, size, [=](Index j) { return float_rank(sums[j]); });
        } else if (metric == Metric::tanimoto) {  // Its scores are never negative, so their bits are their ranks.
            keep(*this, query, row, size, [=, ones = query_counts[query], others = row_counts + row](Index j) {
                const int32_t both = int32_t(sums[j]), either = ones - both + others[j];
                return bit_cast<int32_t>(float(both) / float(either + (either == 0)));
            });
        } else if (metric == Metric::hamming) {
            keep(*this, query, row, size, [=](Index j) { return ~int32_t(sums[j]); });
        } else {
            keep(*this, query, row, size, [=](Index j) { return int32_t(sums[j]); });
        }
    }
}

template void Search::offer(Index, Index, Index, const float*) const;
template void Search::offer(Index, Index, Index, const int32_t*) const;
template void Search::offer(Index, Index, Index, const int64_t*) const;
template void Search::offer(Index, Index, Index, const uint64_t*) const;

void Search::finish(Index query) const {
    const uint64_t* const keys = Best(*this, query).sorted();
    for (Index i = 0; i < k; ++i) write_match(*this, query * k + i, rank_in(keys[i]), row_in(keys[i]));
}

}  // namespace anygemm
