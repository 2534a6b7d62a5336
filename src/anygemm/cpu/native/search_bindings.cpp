// The Python bindings of a search, and its passes over whole arrays. Addresses and sizes are trusted.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "../../native/launcher/steps.h"
#include "search.h"

namespace anygemm {
namespace {

using namespace nb::literals;
using std::int32_t, std::int64_t;

constexpr Index elements_per_task = 1 << 15, elements_per_thread = 1 << 17;

// Calls `work(first, end)` for runs of rows, each row being about that many elements of work.
template <class Work>
void for_rows(Index count, Index elements, const Work& work) {
    const Index step = divide_up(elements_per_task, std::max<Index>(elements, 1));
    with_team(int(std::min<Index>(count * elements / elements_per_thread + 1, 1024)), [&](Team& team) {
        return team.for_each(divide_up(count, step),
                             [&](Index task) { work(task * step, std::min(task * step + step, count)); });
    });
}

// Dense values. Under the cosine they have unit length.
template <class Real>
void read_queries(const Vectors& vectors, const RealLoops<Real>& loops, Metric metric, Index first, Index count,
                  Real* values) {
    const Index length = vectors.length;
    for_rows(count, length, [&](Index begin, Index end) {
        for (Real* line = values + begin * length; begin < end; ++begin, line += length) {
            read_values(vectors.matrix, first + begin, 0, length, line);
            if (metric != Metric::cosine) continue;
            const double squares = loops.sum_squares(line, length), factor = squares > 0 ? 1 / std::sqrt(squares) : 0;
            for (Index i = 0; i < length; ++i) line[i] = Real(line[i] * factor);
        }
    });
}

// In each column, the median of the means of some samples.
void find_centre(const Vectors& vectors, Index count, Index groups, Index group_rows, Pointer centre) {
    const Index length = vectors.length;
    std::vector<float> means(length * groups), values(length);
    for (Index i = 0; i < groups * group_rows; ++i) {
        read_values(vectors.matrix, i * count / (groups * group_rows), 0, length, values.data());
        float* const mean = means.data() + i % groups * length;
        for (Index j = 0; j < length; ++j) mean[j] += std::abs(values[j]) < 0x1p100f ? values[j] / group_rows : 0;
    }
    float* const out = At<float>(centre);
    std::fill_n(out, round_up(length, 16), 0.0f);
    values.resize(groups);
    for (Index j = 0; j < length; ++j) {
        for (Index group = 0; group < groups; ++group) values[group] = means[group * length + j];
        std::nth_element(values.begin(), values.begin() + groups / 2, values.end());
        out[j] = values[groups / 2];
    }
}

void encode(const Vectors& vectors, const SearchLoops& loops, Metric metric, bool is_query, float rho,
            float rounding_share, Index first, Index count, Pointer centre, Pointer codes, Pointer terms) {
    const Index length = vectors.length, padded = round_up(length, 16);
    for_rows(count, length, [&](Index begin, Index end) {
        std::vector<float> values(padded);
        CodedVector vector{metric, is_query, padded, rho, rounding_share, At<float>(centre), values.data(), nullptr};
        for (Index i = begin; i < end; ++i) {
            if (vectors.holds<float>()) {
                const Byte* const row = vectors.matrix.data + (first + i) * vectors.matrix.row_stride;
                for (Index byte = 0; byte < 4 * length; byte += 64)
                    __builtin_prefetch(row + 2 * vectors.matrix.row_stride + byte, 0, 2);
                std::memcpy(values.data(), row, 4 * length);
            } else {
                read_values(vectors.matrix, first + i, 0, length, values.data());
            }
            vector.codes = At<std::int8_t>(codes) + i * padded;
            At<BoundTerms>{terms}[i] = loops.encode(vector);
        }
    });
}

void sum_squares(const Vectors& vectors, Index count, Pointer counts) {
    for_rows(count, vectors.length, [&](Index begin, Index end) {
        std::vector<std::int16_t> values(vectors.length);
        for (Index i = begin; i < end; ++i) {
            read_row<std::int16_t>(vectors.matrix, i, 0, vectors.length, values.data());
            std::uint32_t squares = 0;
            for (const std::int16_t value : values) squares += value * value;
            At<int32_t>{counts}[i] = squares;
        }
    });
}

// Moves each match to its query's run, in place. `starts`, all zero at first, gets where they begin, and the end.
template <class Bits>
void group_matches(Index count, Index queries, int64_t* starts, int32_t* owners, Bits* scores, int64_t* rows) {
    for (Index i = 0; i < count; ++i) ++starts[owners[i] + 1];
    std::partial_sum(starts, starts + queries + 1, starts);
    std::vector<int64_t> next(starts, starts + queries);
    for (Index query = 0; query < queries; ++query) {
        while (next[query] < starts[query + 1]) {
            const Index from = next[query], to = next[owners[from]]++;
            std::swap(owners[from], owners[to]), std::swap(scores[from], scores[to]), std::swap(rows[from], rows[to]);
        }
    }
}

// Sorts each query's run by keys that hold a score above its row. No match is NaN, and neither zero is negative.
template <class Bits, class Key>
void sort_matches(Index queries, const int64_t* starts, Bits* scores, int64_t* rows, Bits flip, bool are_floats) {
    constexpr int shift = 4 * sizeof(Key);
    constexpr Bits top = Bits(1) << (8 * sizeof(Bits) - 1);
    const auto mirrored = [=](Bits bits) { return are_floats && bits & top ? bits ^ (top - 1) : bits; };
    for_rows(queries, 64 * starts[queries] / std::max<Index>(queries, 1), [&](Index query, Index end) {
        for (std::vector<Key> keys; query < end; ++query) {
            const Index first = starts[query], count = starts[query + 1] - first;
            keys.resize(count);
            for (Index i = 0; i < count; ++i) {
                const Bits bits = are_floats && scores[first + i] == top ? 0 : scores[first + i];
                keys[i] = Key(Bits(mirrored(bits) ^ flip)) << shift | Key(rows[first + i]);
            }
            std::sort(keys.begin(), keys.end());
            for (Index i = 0; i < count; ++i) {
                scores[first + i] = mirrored(Bits(keys[i] >> shift) ^ flip);
                rows[first + i] = int64_t(keys[i] << shift >> shift);
            }
        }
    });
}

void bind_matches(nb::module_& module) {
    module.def("group_matches", [](Index count, Index queries, Pointer starts, Pointer owners, Pointer scores,
                                   int score_bytes, Pointer rows) {
        const nb::gil_scoped_release released;
        const auto group = [&](auto* bits) {
            group_matches(count, queries, At<int64_t>(starts), At<int32_t>(owners), bits, At<int64_t>(rows));
        };
        score_bytes == 4 ? group(At<std::uint32_t>(scores).pointer) : group(At<std::uint64_t>(scores).pointer);
    });
    module.def("sort_matches", [](Index queries, Pointer starts, Pointer scores, int score_bytes, Pointer rows,
                                  std::uint64_t flip, bool are_floats, bool has_wide_rows) {
        const auto sort = [&](auto bits, auto key) {
            using Bits = decltype(bits);
            sort_matches<Bits, decltype(key)>(queries, At<int64_t>(starts), At<Bits>(scores), At<int64_t>(rows),
                                              Bits(flip), are_floats);
        };
        if (score_bytes == 8) return sort(std::uint64_t{}, __uint128_t{});
        has_wide_rows ? sort(std::uint32_t{}, __uint128_t{}) : sort(std::uint32_t{}, std::uint64_t{});
    });
}

void bind_vectors(nb::module_& module) {
    nb::class_<Vectors>(module, "Vectors")
        .def("__init__",
             [](Vectors* self, const ScaledMatrix& matrix, Index length, Pointer data,
                std::array<Pointer, part_count> parts) {
                 ScaleAddresses addresses;
                 std::transform(parts.begin(), parts.end(), addresses.begin(), [](At<Byte> at) { return at; });
                 new (self) Vectors{matrix.at(At<Byte>(data), addresses), length};
             })
        .def("read_queries",
             [](const Vectors& self, const SearchLoops& loops, Metric metric, Index first, Index count, Pointer values,
                bool are_doubles) {
                 are_doubles ? read_queries<double>(self, loops.doubles, metric, first, count, At<double>(values))
                             : read_queries<float>(self, loops.floats, metric, first, count, At<float>(values));
             })
        .def("find_centre", find_centre)
        .def("encode", encode)
        .def("sum_squares", sum_squares);
}

}  // namespace

void bind_search(nb::module_& module) {
    nb::enum_<Metric>(module, "Metric")
        .value("hamming", Metric::hamming)
        .value("tanimoto", Metric::tanimoto)
        .value("dice", Metric::dice)
        .value("dot", Metric::dot)
        .value("l2", Metric::l2)
        .value("cosine", Metric::cosine);
    nb::class_<SearchLoops>(module, "SearchLoops");
    module.def(
        "search_loops",
        []([[maybe_unused]] int vector_bits) {
#if defined(ANYGEMM_WIDE_SEARCH)
            if (vector_bits > 128) return vector_bits > 256 ? &avx512_search_loops : &avx2_search_loops;
#endif
            return &portable_search_loops;
        },
        nb::rv_policy::reference);
    bind_vectors(module);
    bind_matches(module);
    nb::class_<Search>(module, "Search")
        .def(nb::init<const SearchLoops*, Metric, bool, bool, Pointer, Pointer, Pointer, Pointer, Pointer, int, int64_t,
                      Index, Index, Pointer, Index, Index, int64_t, Index, Pointer, Pointer, std::optional<Vectors>,
                      Pointer, Pointer, Pointer>(),
             nb::kw_only(), "loops"_a, "metric"_a, "has_float_scores"_a, "smallest_first"_a, "query_counts"_a,
             "row_counts"_a, "allowed"_a, "scores"_a, "indices"_a, "index_bytes"_a, "index_base"_a, "k"_a,
             "first_query"_a, "lists"_a, "list_stride"_a, "row_length"_a, "least_rank"_a, "capacity"_a,
             "query_indices"_a, "match_count"_a, "rows"_a.none(), "query_values"_a, "query_terms"_a, "row_terms"_a)
        .def("score_all",
             [](const Search& self, Index queries, Index rows, bool are_doubles) {
                 const double work = (queries + 4.0) * rows * (self.rows->length + 16.0) / (8 * elements_per_thread);
                 with_team(int(std::min(work + 1, 1024.0)), [&](Team& team) {
                     return are_doubles ? self.score_all<double>(queries, rows, team)
                                        : self.score_all<float>(queries, rows, team);
                 });
             })
        .def("rescore",
             [](const Search& self, Index queries, Pointer bounds, Pointer candidates, Index width) {
                 for_rows(queries, width * self.rows->length, [&](Index begin, Index end) {
                     for (Index query = self.first_query + begin; query < self.first_query + end; ++query)
                         self.rescore(query, At<float>(bounds) + query * width, At<int64_t>(candidates) + query * width,
                                      width);
                 });
             })
        .def("finish", [](const Search& self, Index queries) {
            for_rows(queries, 32 * self.k, [&](Index begin, Index end) {
                for (Index query = begin; query < end; ++query) self.finish(self.first_query + query);
            });
        });
}

}  // namespace anygemm
