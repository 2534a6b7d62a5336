// The epilogue of a search: sums are tested in registers, and only candidates reach memory.
// A lane's part of a strip (see gemm/strip.cuh) is tested in groups: its 8 sums from 32 columns of one row.
#pragma once
#include "gemm/schedule.cuh"
#include "search/collector.cuh"
#include "search/metrics.cuh"

constexpr int GROUP = 8;
// The last row of each strip may be all ones, so that its sums are the popcounts of the database's rows.
constexpr bool COUNTS_IN_STRIP = STRIP_QUERIES < STRIP_ROWS;
constexpr bool HAS_LIMITS = is_same<Kept, Candidates> || is_same<Kept, Matches>;

using Term = Metric::Term;

// Tiles run down the queries first, so the database is read once. Blocks take turns at them, unless they are short: then
// each takes a stretch, and so keeps its columns and their terms for many tiles. A step needs no division.
class ScanOrder {
  static constexpr u32 CLUSTER_ROWS = TILE_M * CLUSTER;

  const Problem& problem;
  u32 height, row, column, rows_on, columns_on, end_row, end_column;

 public:
  INLINE explicit ScanOrder(const Problem& problem) : problem(problem) {
    const u32 down = ceil_div<u32>(problem.m, CLUSTER_ROWS), across = ceil_div<u32>(problem.n, TILE_N);
    const u32 own = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
    const auto find = [&](u32 whole_columns, u32 tiles, u32& row, u32& column) {
      row = tiles % down * CLUSTER_ROWS, column = (whole_columns + tiles / down) * TILE_N;
    };
    if (ONE_STEP && down > 1) {
      const u32 each = across / clusters, other_tiles = across % clusters * down;
      find(own * each, own * other_tiles / clusters, row, column), find(0, 1, rows_on, columns_on);
      find((own + 1) * each, (own + 1) * other_tiles / clusters, end_row, end_column);
    } else {
      find(0, own, row, column), find(0, clusters, rows_on, columns_on), find(across, 0, end_row, end_column);
    }
    height = down * CLUSTER_ROWS, row += blockIdx.x % CLUSTER * TILE_M;
  }

  INLINE bool next(Tile& tile) {
    if (column + (row >= end_row) > end_column) return false;
    tile = {.row = int(row), .column = int(column), .row_end = int(problem.m), .steps = ONE_STEP ? 1 : int(problem.split_steps)};
    row += rows_on, column += columns_on;
    if (row >= height) row -= height, column += TILE_N;
    return true;
  }
};

// Keeps the compiler from saving what the first test made of every sum, for the rare second one.
template <class T> INLINE T opaque(T value) {
  if constexpr (is_same<T, int>) asm volatile("" : "+r"(value));
  if constexpr (is_same<T, float>) asm volatile("" : "+f"(value));
  return value;
}

// Calls `work.at<index>()`: registers can only be named by constants.
template <int FIRST, int COUNT, class Work> INLINE void with_constant(int index, Work& work) {
  if constexpr (COUNT == 1) work.template at<FIRST>();
  else if (index < FIRST + COUNT / 2) with_constant<FIRST, COUNT / 2>(index, work);
  else with_constant<FIRST + COUNT / 2, COUNT - COUNT / 2>(index, work);
}

// A plane's scan of strips that are WIDTH columns wide. `staged` is shared memory of its own, for WIDTH terms and any halves.
template <int WIDTH> class Scanner {
  static constexpr int SPANS = WIDTH / 32;
  static constexpr bool FETCHES_TERMS = Metric::HAS_TERMS && !COUNTS_IN_STRIP;
  static constexpr bool HAS_HOLES = IS_MASKED || is_same<Kept, BestKey>;  // Which then include the columns past the edge.
  static constexpr bool TESTS_PAIRS = HAS_PAIRED_MAXIMUM && is_same<Metric, Hamming> && ONE_STEP && HAS_LIMITS && FETCHES_TERMS && !HAS_HOLES;
  using Sums = Sum[WIDTH / 2];
  struct alignas(16) GroupTerms { Term at[GROUP]; };
  union alignas(16) GroupHalves { short at[GROUP]; u32 pairs[GROUP / 2]; };

  // Group `2 * span + half` lies in the lane's upper or lower row.
  static INLINE constexpr int sum_index(int group, int i) { return group / 2 * 16 + i / 2 * 4 + group % 2 * 2 + i % 2; }
  static INLINE constexpr int column_offset(int i) { return i / 2 * 8 + i % 2; }
  static INLINE constexpr int span_shift(int span) { return span / 4 * 32 + span % 4 * 2; }
  static constexpr u32 GROUP_COLUMNS = 0x03030303;  // A bit at each `column_offset`.

  struct GroupSums {
    const Sums& sums;
    Sum values[GROUP];

    template <int INDEX> INLINE void at() {
      UNROLL for (int i = 0; i < GROUP; ++i) values[i] = opaque(sums[sum_index(INDEX, i)]);
    }
  };

 public:
  static constexpr int STAGED_BYTES = WIDTH * (sizeof(Term) + TESTS_PAIRS * sizeof(short));

  // What is fetched for a strip, apart from its use, so that the loads can run ahead.
  struct Columns { Term terms[SPANS]; u32 allowed[SPANS]; };
  struct Queries { Metric::Own terms[2]; Key limits[2]; };
  // The tests for a lane's two rows, and the groups that are worth testing.
  struct Gates { Metric upper, lower; u32 open_groups; };

 private:
  const Search& search;
  const Epilogue epilogue;
  const u32 columns;  // Of this pass.
  GroupTerms* const staged;
  Collector collector;
  u64 open_columns = 0;  // Of this lane, in the strip that is staged.

  INLINE GroupTerms terms_of(int span) const { return Metric::HAS_TERMS ? staged[4 * span + lane_index() % 4] : GroupTerms{}; }
  INLINE GroupHalves* halves() const { return reinterpret_cast<GroupHalves*>(staged + 4 * SPANS); }
  INLINE u32 open_in(int span) const { return HAS_HOLES ? u32(open_columns >> span_shift(span)) & GROUP_COLUMNS : GROUP_COLUMNS; }
  INLINE bool is_open(int span, int i) const { return open_in(span) >> column_offset(i) & 1; }
  INLINE u32 row_at(u32 column) const { return column * u32(search.row_step); }
  static INLINE u32 first_column(u32 tile_column, int span) { return tile_column + span * 32 + lane_index() % 4 * 2; }

  static INLINE int query_at(int strip_row, int half) {
    return u32(strip_row) / STRIP_ROWS * STRIP_QUERIES + lane_index() / 4 + 8 * half;
  }

  INLINE void stage_counts(const Sums& sums) const {
    __syncwarp();
    if (lane_index() >= 28)
      UNROLL for (int span = 0; span < SPANS; ++span)
        UNROLL for (int i = 0; i < GROUP; ++i) reinterpret_cast<int*>(staged + 4 * span + lane_index() % 4)[i] = sums[sum_index(2 * span + 1, i)];
    __syncwarp();
  }

  // The largest value among a group's open columns.
  template <class Valuer> INLINE auto best_in(const Sums& sums, int group, const GroupTerms& terms, Valuer value_of) const {
    auto best = value_of(sums[sum_index(group, 0)], terms.at[0]);
    if (!is_open(group / 2, 0)) best = no_merit<decltype(best)>();
    UNROLL for (int i = 1; i < GROUP; ++i) {
      const auto value = value_of(sums[sum_index(group, i)], terms.at[i]);
      if (is_open(group / 2, i)) best = better(best, value);
    }
    return best;
  }

  INLINE void score_group(const Sums& sums, int group, const Metric& metric, Score (&scores)[GROUP]) const {
    const GroupTerms terms = terms_of(group / 2);
    GroupSums picked = {sums};
    with_constant<0, 2 * SPANS>(group, picked);
    UNROLL for (int i = 0; i < GROUP; ++i) scores[i] = metric.score(epilogue, picked.values[i], terms.at[i]);
  }

  INLINE void collect(const Sums& sums, int group, const Metric metric, int query, u32 tile_column) {
    Score scores[GROUP];
    score_group(sums, group, metric, scores);
    u32 chosen = 0;
    UNROLL for (int i = 0; i < GROUP; ++i)
      if (metric.cutoff.admits(scores[i]) && is_open(group / 2, i)) chosen |= 1 << i;
    const u32 column = first_column(tile_column, group / 2);
    if (!HAS_HOLES && tile_column + WIDTH > columns)
      _Pragma("unroll 1") for (int i = 0; i < GROUP; ++i)
        if (column + column_offset(i) >= columns) chosen &= ~(1 << i);
    if (chosen) collector.add(query, chosen, [&](u32 i) { return key_of(pick(scores, i), row_at(column + column_offset(i % GROUP))); });
  }

  template <class M> INLINE bool may_have_candidate(const Sums& sums, int group, const M& metric) const {
    if constexpr (TESTS_PAIRS) {
      const GroupHalves terms = halves()[4 * (group / 2) + lane_index() % 4];
      u32 best = metric.paired_floor();
      UNROLL for (int i = 0; i < GROUP; i += 2)
        best = M::paired_best(best, sums[sum_index(group, i)], sums[sum_index(group, i + 1)], terms.pairs[i / 2]);
      return best != metric.paired_floor();
    } else {
      return metric.may_admit(best_in(sums, group, terms_of(group / 2), [&](Sum sum, Term term) { return metric.merit(epilogue, sum, term); }));
    }
  }

  INLINE void keep_candidates(const Sums& sums, const Gates& gates, int strip_row, u32 column) {
    u32 groups = 0;
    UNROLL for (int group = 0; group < 2 * SPANS; ++group)
      if (may_have_candidate(sums, group, group % 2 ? gates.lower : gates.upper)) groups |= 1 << group;
    // The plane leaves together, or the compiler would treat the whole main loop as divergent.
    for (groups &= gates.open_groups; __any_sync(~0u, groups); groups &= groups - 1) {
      const u32 group = __ffs(groups) - 1;
      Metric metric = gates.upper;
      if (group % 2) metric = gates.lower;
      if (groups) collect(sums, group, metric, query_at(strip_row, group % 2), column);
    }
  }

  // Only the first of a row's best groups is looked into.
  INLINE void keep_best(const Sums& sums, const Gates& gates, int strip_row, u32 tile_column) const {
    u32 ranks[2] = {NAN_RANK, NAN_RANK};
    int spans[2] = {};
    UNROLL for (int span = SPANS - 1; span >= 0; --span) {
      const GroupTerms terms = terms_of(span);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Metric& metric = half ? gates.lower : gates.upper;
        const u32 rank = rank_of(best_in(sums, 2 * span + half, terms, [&](Sum sum, Term term) { return metric.score(epilogue, sum, term); }));
        if (open_in(span) && rank <= ranks[half]) ranks[half] = rank, spans[half] = span;
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      Score scores[GROUP];
      score_group(sums, 2 * spans[half] + half, half ? gates.lower : gates.upper, scores);
      Key key = NO_KEY;
      UNROLL for (int i = GROUP - 1; i >= 0; --i)
        if (is_open(spans[half], i) && rank_of(scores[i]) == ranks[half])
          key = key_of(scores[i], row_at(first_column(tile_column, spans[half]) + column_offset(i)));
      key = best_of_lanes<0b11>(key);
      if (lane_index() % 4 == 0 && gates.open_groups >> half & 1) atomicMin(search.limits + query_at(strip_row, half), key);
    }
  }

  // A list has room for an even number of keys, so each pair is one store.
  INLINE void keep_all(const Sums& sums, const Gates& gates, int strip_row, u32 tile_column) const {
    UNROLL for (int span = 0; span < SPANS; ++span) {
      const GroupTerms terms = terms_of(span);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Metric& metric = half ? gates.lower : gates.upper;
        const int query = query_at(strip_row, half);
        UNROLL for (int i = 0; i < GROUP; i += 2) {
          const u32 column = first_column(tile_column, span) + column_offset(i);
          const Score left = metric.score(epilogue, sums[sum_index(2 * span + half, i)], terms.at[i]);
          const Score right = metric.score(epilogue, sums[sum_index(2 * span + half, i + 1)], terms.at[i + 1]);
          const bool is_inside = gates.open_groups >> half & 1 && column < columns;
          if constexpr (is_same<Kept, AllKeys>) {
            const ulonglong2 keys = {is_open(span, i) ? key_of(left, row_at(column)) : NO_KEY,
                                     is_open(span, i + 1) ? key_of(right, row_at(column + 1)) : NO_KEY};
            if (is_inside) *reinterpret_cast<ulonglong2*>(search.list(query) + column) = keys;
          } else {
            Score* const out = search.scores + (search.first_query + query) * columns + column;
            const uint2 pair = {bit_cast<u32>(as_reported(left)), bit_cast<u32>(as_reported(right))};
            if (is_inside && STORES_PAIRS) *reinterpret_cast<uint2*>(out) = pair;
            if (is_inside && !STORES_PAIRS) out[0] = as_reported(left);
            if (is_inside && !STORES_PAIRS && column + 1 < columns) out[1] = as_reported(right);
          }
        }
      }
    }
  }

 public:
  // `whole` is the product of all queries and all rows.
  INLINE Scanner(const Search& search, const Problem& whole, u32 columns, char* staged)
      : search(search), epilogue(whole, 0), columns(columns), staged(reinterpret_cast<GroupTerms*>(staged)), collector(search) {}

  INLINE ~Scanner() { collector.flush(); }

  INLINE Columns fetch_columns(u32 first) const {
    Columns fetched = {};
    UNROLL for (int span = 0; span < SPANS; ++span) {
      const u32 column = first + 32 * span + lane_index(), row = row_at(smaller(column, columns - 1));
      if constexpr (FETCHES_TERMS) fetched.terms[span] = Metric::term(search, epilogue, row);
      if (HAS_HOLES && column < columns) fetched.allowed[span] = IS_MASKED ? search.allowed[row] : 1;
    }
    return fetched;
  }

  INLINE Queries fetch_queries(int strip_row) const {
    Queries fetched;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int query = smaller<int>(query_at(strip_row, half), search.queries - 1);
      fetched.terms[half] = Metric::own(search, epilogue, query);
      fetched.limits[half] = HAS_LIMITS ? __ldcg(search.limits + query) : NO_KEY;
    }
    return fetched;
  }

  template <class M = Metric> INLINE void stage(const Columns& fetched) {
    const int lane = lane_index();
    if constexpr (FETCHES_TERMS) {
      __syncwarp();
      UNROLL for (int span = 0; span < SPANS; ++span) {
        const int group = 4 * span + lane % 8 / 2, i = lane / 8 * 2 + lane % 2;
        staged[group].at[i] = fetched.terms[span];
        if constexpr (TESTS_PAIRS) halves()[group].at[i] = M::half_term(fetched.terms[span]);
      }
      __syncwarp();
    }
    if constexpr (HAS_HOLES) {
      open_columns = 0;
      UNROLL for (int span = 0; span < SPANS; ++span)
        open_columns |= u64(__ballot_sync(~0u, fetched.allowed[span]) >> lane % 4 * 2 & GROUP_COLUMNS) << span_shift(span);
    }
  }

  // Past the row in a query's limit, a tie with its score loses. So equal rows cost no more than others.
  INLINE Gates gates(const Queries& fetched, int strip_row, u32 column) const {
    const u32 first_row = row_at(column);
    const auto metric = [&](int half) { return Metric(Cutoff((fetched.limits[half] - 1 - first_row) >> 32), fetched.terms[half]); };
    const auto is_open = [&](int half) {
      const bool is_query = lane_index() / 4 + 8 * half < STRIP_QUERIES && query_at(strip_row, half) < int(search.queries);
      return is_query && fetched.limits[half] > first_row;
    };
    return {metric(0), metric(1), (is_open(0) ? 0x55555555u : 0) | (is_open(1) ? 0xAAAAAAAAu : 0)};
  }

  INLINE void scan(const Sums& sums, const Gates& gates, int strip_row, u32 column) {
    if constexpr (COUNTS_IN_STRIP) stage_counts(sums);
    if constexpr (HAS_LIMITS) keep_candidates(sums, gates, strip_row, column);
    else if constexpr (is_same<Kept, BestKey>) keep_best(sums, gates, strip_row, column);
    else keep_all(sums, gates, strip_row, column);
  }
};
