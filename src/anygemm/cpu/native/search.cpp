#include "search.h"

#include <sched.h>

#include <algorithm>
#include <vector>

namespace anygemm {
namespace {

using std::int32_t, std::int64_t, std::uint32_t, std::uint64_t;

constexpr Index chunk = 1024, rows_at_once = 16;
constexpr uint32_t sign_bit = 0x80000000;

// A larger key is better, and no row's key is zero.
uint64_t key_of(int32_t rank, Index row) { return uint64_t(rank ^ sign_bit) << 32 | ~uint32_t(row); }
int32_t rank_in(uint64_t key) { return uint32_t(key >> 32) ^ sign_bit; }
Index row_in(uint64_t key) { return ~uint32_t(key); }

// As `float_rank` in kernels/ranks.h.
int32_t rank_of(float score) {
    const int32_t bits = bit_cast<int32_t>(score + 0.0f);
    return score != score ? INT32_MIN : bits < 0 ? bits ^ INT32_MAX : bits;
}

void write_scores(const Search& search, Index at, const int32_t* ranks, Index count) {
    int32_t* const scores = reinterpret_cast<int32_t*>(search.scores.pointer) + at;
    search.loops->restore(ranks, count, search.has_float_scores, search.smallest_first, scores);
}

void write_index(const Search& search, Index at, int64_t index) {
    Byte* const to = search.indices + at * search.index_bytes;
    search.index_bytes == 8 ? std::memcpy(to, &index, 8) : std::memcpy(to, &index, 4);
}

// One query's best keys, with the worst of them at the root. The root only improves, so it is read without the lock.
class Best {
public:
    Best(const Search& search, Index query)
        : lock_(search.lists + (query - search.first_query) * search.list_stride), heap_(lock_ + 1), k_(search.k) {}

    uint64_t worst() const { return __atomic_load_n(heap_, __ATOMIC_RELAXED); }

    // What a row from this one on needs. A tie is not enough after the root's row, which keeps equal rows cheap.
    int64_t least_rank(Index row) const {
        const uint64_t key = worst();
        return int64_t(rank_in(key)) + (row > row_in(key));
    }

    template <class Keys>
    void take(Index count, const Keys& key_at) const {
        while (__atomic_exchange_n(lock_, 1, __ATOMIC_ACQUIRE)) {
            for (int spins = 0; __atomic_load_n(lock_, __ATOMIC_RELAXED); ++spins) {
                if (spins > 10'000) sched_yield();  // The holder may have lost its core.
            }
        }
        for (Index i = 0; i < count; ++i) {
            if (const uint64_t key = key_at(i); key > heap_[0]) replace_worst(key);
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

// One query's paired scores with consecutive rows. There are 16 values or more, so no room is needed past them.
void score_rows(const Search& search, Index query, Index row, Index count, float* scores) {
    const Index length = search.rows->length;
    const auto* const asked = reinterpret_cast<const float*>(search.query_values.pointer);
    Index stride;
    const float* const values = search.rows->read<float>(row, count, stride);
    search.loops->floats.score_pairs(
        {search.metric, length, asked + (query - search.first_query) * length, values, 1, 0, count, stride, scores, 0});
}

int32_t true_rank(const Search& search, Index query, Index row) {
    float score;
    score_rows(search, query, row, 1, &score);
    return rank_of(score);
}

// One query's ranks of consecutive rows, and the places of those that reach a bar.
class Ranked {
public:
    Ranked(const Search& search, Index query, Index row, const Line& line)
        : search_(search), query_(query), row_(row), line_(line) {}

    void keep() {
        if (search_.row_length) return keep_all();
        if (!search_.k) return keep_matches();
        const Best best(search_, query_);
        const int64_t least = best.least_rank(row_);
        if (!reaches(least)) return;
        if (line_.row_terms) return rescore_best(best, least);
        if (find(search_.k == 1 ? best_ : least)) best.take(found_, [&](Index i) { return key_at(i); });
    }

private:
    bool reaches(int64_t least) { return (best_ = search_.loops->rank(line_, least, ranks_)) >= least; }

    uint64_t key_at(Index i) const { return key_of(ranks_[places_[i]], row_ + places_[i]); }

    // A row that is not allowed has the lowest rank, which others may share.
    Index find(int64_t least) {
        found_ =
            least > best_ ? 0 : search_.loops->find(ranks_, line_.count, std::max<int64_t>(least, INT32_MIN), places_);
        if (line_.allowed && least <= INT32_MIN)
            found_ = std::remove_if(places_, places_ + found_, [&](int32_t j) { return !line_.allowed[j]; }) - places_;
        return found_;
    }

    // The rows with the best bounds go first, and their scores rule out most of the others.
    void rescore_best(const Best& best, int64_t least) {
        const auto rescore = [&](Index i) {
            if (key_at(i) <= best.worst()) return;
            const uint64_t key = key_of(true_rank(search_, query_, row_ + places_[i]), row_ + places_[i]);
            if (key > best.worst()) best.take(1, [&](Index) { return key; });
        };
        int64_t done = INT64_MAX;
        if (search_.k == 1 && !best.worst()) {
            for (Index i = 0, count = find(done = best_); i < count; ++i) rescore(i);
            least = best.least_rank(row_);
        }
        if (find(least) > line_.count / 3 && best.worst() && done == INT64_MAX) return rescore_all();
        if (found_ > 4 * search_.k) {
            const auto is_better = [&](int32_t i, int32_t j) { return ranks_[i] > ranks_[j]; };
            std::nth_element(places_, places_ + search_.k, places_ + found_, is_better);
        }
        for (Index i = 0; i < found_; ++i) {
            if (ranks_[places_[i]] < done) rescore(i);
        }
    }

    // Where the bound fails, as it does for near-duplicates, several rows at a time take less time.
    void rescore_all() const {
        float scores[chunk];
        for (Index j = 0; j < line_.count; j += rows_at_once)
            score_rows(search_, query_, row_ + j, std::min(rows_at_once, line_.count - j), scores + j);
        Line scored = line_;
        scored.floats = scores, scored.row_terms = nullptr;
        Ranked(search_, query_, row_, scored).keep();
    }

    void keep_all() {
        const Index at = query_ * search_.row_length + row_;
        // The next query's scores come next, too far away for the processor to foresee.
        for (Index j = 0; j < line_.count; j += 16)
            __builtin_prefetch(search_.scores + 4 * (at + search_.row_length + j), 1);
        reaches(INT64_MIN);
        write_scores(search_, at, ranks_, line_.count);
    }

    void keep_matches() {
        if (!reaches(search_.least_rank) || !find(search_.least_rank)) return;
        if (line_.row_terms) {
            const auto misses = [&](int32_t j) {
                return (ranks_[j] = true_rank(search_, query_, row_ + j)) < search_.least_rank;
            };
            found_ = std::remove_if(places_, places_ + found_, misses) - places_;
        }
        const Index first = __atomic_fetch_add(search_.match_count.pointer, found_, __ATOMIC_RELAXED);
        const Index count = std::min(found_, search_.capacity - first);
        for (Index i = 0; i < count; ++i) {
            write_index(search_, first + i, search_.index_base + row_ + places_[i]);
            search_.query_indices[first + i] = int32_t(query_);
            ranks_[i] = ranks_[places_[i]];  // The places are in order.
        }
        if (count > 0) write_scores(search_, first, ranks_, count);
    }

    alignas(64) int32_t ranks_[chunk], places_[chunk];
    const Search& search_;
    const Index query_, row_;
    const Line& line_;
    int32_t best_ = 0;
    Index found_ = 0;
};

}  // namespace

template <class Real>
const Real* Vectors::read(Index first, Index count, Index& stride) const {
    if (holds<Real>()) {
        stride = matrix.row_stride / Index(sizeof(Real));
        return reinterpret_cast<const Real*>(matrix.data) + first * stride;
    }
    thread_local std::vector<Real> values;
    values.resize(std::max<Index>(values.size(), count * (stride = length)));
    for (Index i = 0; i < count; ++i) read_values(matrix, first + i, 0, length, values.data() + i * length);
    return values.data();
}

template <class Sum>
void Search::offer(Index query, Index row, Index count, const Sum* sums) const {
    if (rows) query += first_query;
    for (; count > 0; count -= chunk, row += chunk, sums += chunk) {
        Line line{metric, std::min(chunk, count), nullptr, nullptr, 0, nullptr, nullptr, nullptr, nullptr};
        [[maybe_unused]] int32_t narrowed[sizeof(Sum) == 8 ? chunk : 1];
        if constexpr (std::is_same_v<Sum, float>) {
            line.floats = sums;
        } else if constexpr (std::is_same_v<Sum, int32_t>) {
            line.integers = sums;
        } else {
            std::copy_n(sums, line.count, narrowed), line.integers = narrowed;
        }
        if (query_counts) line.query_count = query_counts[query], line.row_counts = row_counts + row;
        if (query_terms) line.query_terms = query_terms + (query - first_query), line.row_terms = row_terms + row;
        if (allowed) line.allowed = allowed + row;
        Ranked(*this, query, row, line).keep();
    }
}

template void Search::offer(Index, Index, Index, const float*) const;
template void Search::offer(Index, Index, Index, const int32_t*) const;
template void Search::offer(Index, Index, Index, const int64_t*) const;
template void Search::offer(Index, Index, Index, const uint64_t*) const;

// A task's queries stay in the second-level cache, and a few rows at a time in the first.
template <class Real>
bool Search::score_all(Index queries, Index count, Team& team) const {
    constexpr Index height = 32, width = 256;
    const Index down = divide_up(queries, height), length = rows->length;
    return team.for_each(down * divide_up(count, width), [&](Index task) {
        const Index query = task % down * height, row = task / down * width, columns = std::min(width, count - row);
        Real sums[height * width];
        PairBlock<Real> block{metric, length, nullptr, nullptr, std::min(height, queries - query),
                              length, 0,      0,       sums,    width};
        block.queries = reinterpret_cast<const Real*>(query_values.pointer) + query * length;
        for (Index j = 0; j < columns; j += block.row_count) {
            block.row_count = std::min(rows->holds<Real>() ? width : rows_at_once, columns - j);
            block.rows = rows->read<Real>(row + j, block.row_count, block.row_stride), block.scores = sums + j;
            if constexpr (std::is_same_v<Real, float>)
                loops->floats.score_pairs(block);
            else
                loops->doubles.score_pairs(block);
        }
        for (Index i = 0; i < block.query_count; ++i) {
            if constexpr (std::is_same_v<Real, float>) {
                offer(query + i, row, columns, sums + i * width);
            } else {
                Real* const out =
                    reinterpret_cast<Real*>(scores.pointer) + (first_query + query + i) * row_length + row;
                for (Index j = 0; j < columns; ++j)
                    out[j] = smallest_first ? 0 - sums[i * width + j] : sums[i * width + j];
            }
        }
    });
}

template bool Search::score_all<float>(Index, Index, Team&) const;
template bool Search::score_all<double>(Index, Index, Team&) const;

void Search::rescore(Index query, const float* bounds, const int64_t* candidates, Index count) const {
    const Best best(*this, query);
    for (Index i = 0; i < count && candidates[i] >= 0; ++i) {
        if (key_of(rank_of(smallest_first ? -bounds[i] : bounds[i]), candidates[i]) <= best.worst()) return;
        best.take(1, [&](Index) { return key_of(true_rank(*this, query, candidates[i]), candidates[i]); });
    }
}

void Search::finish(Index query) const {
    const uint64_t* const keys = Best(*this, query).sorted();
    const int32_t worst = has_float_scores ? rank_of(-__builtin_inff()) : INT32_MIN;
    int32_t ranks[chunk];
    for (Index first = 0; first < k; first += chunk) {
        const Index count = std::min(chunk, k - first);
        for (Index i = 0; i < count; ++i) {
            const uint64_t key = keys[first + i];
            ranks[i] = key ? rank_in(key) : worst;
            write_index(*this, query * k + first + i, key ? index_base + row_in(key) : -1);
        }
        write_scores(*this, query * k + first, ranks, count);
    }
}

}  // namespace anygemm
