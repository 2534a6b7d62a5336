// A scan that scores every pair from its values, on the CUDA cores. It serves what int8 cannot screen, and the queries
// that int8 could not settle. A block takes tiles of 128 queries by 128 rows and, for the last few queries, strips of
// 8 by 256, in which each thread reads a row for itself.
#include "search/collector.cuh"
#include "search/pairs.cuh"

constexpr int TILE = 128, OWN = 8;                          // A thread has OWN x OWN sums of a tile.
constexpr int PART = 16 / sizeof(Score), DEPTH = 2 * PART;  // Two threads load each line's share of a step.
constexpr int STAGE = DEPTH * TILE + 16, STRIP_COLUMNS = 4 * DEPTH * TILE / OWN;
static_assert(THREADS * OWN * OWN == TILE * TILE);

struct Parameters {
  Search search;
  Pairs pairs;
};

struct alignas(16) Four { Score at[4]; };

// A tile has two stages of each operand here, along K first. A strip has some columns of its queries.
__shared__ __align__(16) Score staged[4 * STAGE];
__shared__ double norms[TILE];  // Of a tile's rows: their sums of squares, and then the inverse roots.

// The gap before the second half of K spreads the stores over the banks.
INLINE constexpr int offset_of(int k) { return k * TILE + k / PART * 16; }

// The i-th line of the thread that is at `place` along one side of a tile.
INLINE constexpr int line_at(int place, int i) { return i / 4 * (TILE / 2) + place * 4 + i % 4; }

// Lanes that read the same 16 bytes are one or two apart, which lets shared memory serve twice as many at once.
constexpr u32 LANES_ACROSS = 0b01101;
INLINE int place_across() { return (threadIdx.x & 1) | (threadIdx.x >> 1 & 6) | (threadIdx.x >> 2 & 8); }
INLINE int place_down() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 & 2) | (threadIdx.x >> 4 & 12); }

template <int COUNT> INLINE void read_fours(const Score* from, int apart, Score (&values)[COUNT]) {
  UNROLL for (int first = 0; first < COUNT; first += 4) {
    const Four four = *reinterpret_cast<const Four*>(from + first / 4 * apart);
    UNROLL for (int i = 0; i < 4; ++i) values[first + i] = four.at[i];
  }
}

// What a thread keeps of its scores with COUNT columns. The lanes that differ by the bits of SHARERS have the same queries.
template <int COUNT, u32 SHARERS> class Keeper {
  const Search& search;
  const u32 first_column;
  u32 open = 0;  // A bit for each column that counts.
  Collector collector;

  INLINE u32 column(int j) const { return first_column + line_at(0, j); }
  INLINE Key key(int j, float score) const { return open >> j & 1 ? key_of(score, column(j) * u32(search.row_step)) : NO_KEY; }

 public:
  INLINE Keeper(const Search& search, u32 first_column) : search(search), first_column(first_column), collector(search) {
    UNROLL for (int j = 0; j < COUNT; ++j)
      open |= (column(j) < search.columns && (!search.allowed || search.allowed[column(j) * u32(search.row_step)])) << j;
  }

  INLINE ~Keeper() { collector.flush(); }

  // A query of -1 stands for one past the end.
  INLINE void keep(int query, const Score (&scores)[COUNT]) {
    if constexpr (is_same<Kept, AllScores>) {
      UNROLL for (int j = 0; j < COUNT; ++j)
        if (query >= 0 && open >> j & 1) search.scores[(search.first_query + query) * search.columns + column(j)] = as_reported(scores[j]);
    } else if constexpr (is_same<Kept, AllKeys>) {
      UNROLL for (int j = 0; j < COUNT; ++j)
        if (query >= 0 && column(j) < search.columns) search.list(query)[column(j)] = key(j, scores[j]);
    } else if constexpr (is_same<Kept, BestKey>) {
      Key best = NO_KEY;
      UNROLL for (int j = 0; j < COUNT; ++j) best = smaller(best, key(j, scores[j]));
      best = best_of_lanes<SHARERS>(best);
      if (query >= 0 && !(lane_index() & SHARERS)) atomicMin(search.limits + query, best);
    } else {
      const Key limit = query >= 0 ? __ldcg(search.limits + query) : 0;
      u32 chosen = 0;
      UNROLL for (int j = 0; j < COUNT; ++j) chosen |= (key(j, scores[j]) < limit) << j;
      if (chosen) collector.add(query, chosen, [&](u32 j) { return key(j, pick(scores, j)); });
    }
  }
};

INLINE int query_or_none(const Search& search, int place) { return place < search.query_count() ? search.query_at(place) : -1; }
INLINE u32 row_at(const Search& search, u32 column) { return smaller<u32>(column, search.columns - 1) * u32(search.row_step); }

// Tiles and strips run down the queries first, so the rows are read once.
INLINE u32 tiles_down(const Search& search) { return HAS_TILES ? u32(search.query_count() + TILE - 1 - MOST_STRIP_QUERIES) / TILE : 0; }

INLINE void scan_tile(const Parameters& parameters, u32& tile) {
  const auto& [search, pairs] = parameters;
  u32 first_query, first_column;
  const auto find_place = [&] {  // Twice, since the main loop has no register to spare.
    asm volatile("" : "+r"(tile));
    const u32 down = larger(tiles_down(search), 1u);
    first_query = tile % down * TILE, first_column = tile / down * TILE;
  };
  find_place();
  const int line = threadIdx.x / 2, part = threadIdx.x % 2 * PART, length = pairs.rows.length;
  const int query = larger(query_or_none(search, first_query + line), 0);
  const u32 row = row_at(search, first_column + line);
  const Score factor = pairs.factor(query);

  Score next_asked[PART], next_row[PART];
  const auto fetch = [&](int column) {
    if (column + DEPTH <= length) {
      pairs.rows.read_inside(row, column + part, next_row), pairs.queries.read_inside(int(search.first_query) + query, column + part, next_asked);
    } else if (column < length) {
      pairs.rows.read_last(row, column + part, next_row), pairs.queries.read_last(int(search.first_query) + query, column + part, next_asked);
    }
  };

  Score sums[OWN][OWN] = {};
  fetch(0);
  __syncthreads();  // What came before has finished with shared memory.
  if (IS_COSINE && threadIdx.x < TILE) norms[threadIdx.x] = 0;
  _Pragma("unroll 1") for (int column = 0; column < length; column += DEPTH) {
    Score *const asked = staged + column / DEPTH % 2 * 2 * STAGE, *const rows = asked + STAGE;
    UNROLL for (int i = 0; i < PART; ++i) {
      rows[offset_of(part) + offset_of(i) + line] = next_row[i];
      asked[offset_of(part) + offset_of(i) + line] = IS_COSINE ? times(next_asked[i], factor) : next_asked[i];
    }
    __syncthreads();
    fetch(column + DEPTH);
    if (IS_COSINE && threadIdx.x < TILE) {
      double squares = norms[threadIdx.x];
      UNROLL for (int k = 0; k < DEPTH; ++k) squares = Pairs::add_square(squares, rows[offset_of(k) + threadIdx.x]);
      norms[threadIdx.x] = squares;
    }
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      Score left[OWN], right[OWN];
      read_fours(asked + offset_of(k) + 4 * place_down(), TILE / 2, left);
      read_fours(rows + offset_of(k) + 4 * place_across(), TILE / 2, right);
      UNROLL for (int i = 0; i < OWN; ++i)
        UNROLL for (int j = 0; j < OWN; ++j) sums[i][j] = Pairs::step(sums[i][j], left[i], right[j]);
    }
  }
  if constexpr (IS_COSINE) {
    if (threadIdx.x < TILE) norms[threadIdx.x] = inverse_norm(norms[threadIdx.x]);
    __syncthreads();
  }

  UNROLL for (int j = 0; j < OWN; ++j)
    UNROLL for (int i = 0; i < OWN; ++i) sums[i][j] = Pairs::finish(sums[i][j], IS_COSINE ? norms[line_at(place_across(), j)] : 0);
  find_place();
  Keeper<OWN, LANES_ACROSS> keeper(search, first_column + 4 * place_across());
  UNROLL for (int i = 0; i < OWN; ++i) keeper.keep(query_or_none(search, first_query + line_at(place_down(), i)), sums[i]);
}

INLINE void scan_strip(const Parameters& parameters, int first_query, u32 first_column) {
  const auto& [search, pairs] = parameters;
  constexpr int RUN = decltype(pairs.rows)::IS_PLAIN && sizeof(Score) == 4 ? 32 : 8;
  const int queries = smaller(search.query_count() - first_query, OWN), length = pairs.rows.length;
  const int own_query = query_or_none(search, first_query + threadIdx.x / 32);  // Each plane stages one.
  const u32 row = row_at(search, first_column + threadIdx.x);

  Score sums[OWN] = {};
  double squares = 0;
  for (int first = 0; first < length; first += STRIP_COLUMNS) {
    __syncthreads();
    if (own_query >= 0)
      _Pragma("unroll 4") for (int i = lane_index(); i < smaller(STRIP_COLUMNS, length - first + RUN); i += 32)
        staged[threadIdx.x / 32 * STRIP_COLUMNS + i] = pairs.asked(int(search.first_query) + own_query, pairs.factor(own_query), first + i);
    __syncthreads();
    _Pragma("unroll 1") for (int at = 0; at < smaller(STRIP_COLUMNS, length - first); at += RUN) {
      Score values[RUN];
      pairs.rows.read(row, first + at, values);
      if constexpr (IS_COSINE)
        UNROLL for (const Score value : values) squares = Pairs::add_square(squares, value);
      UNROLL for (int i = 0; i < OWN; ++i) {
        if (i >= queries) break;
        Score asked[RUN];
        read_fours(staged + i * STRIP_COLUMNS + at, 4, asked);
        UNROLL for (int k = 0; k < RUN; ++k) sums[i] = Pairs::step(sums[i], asked[k], values[k]);
      }
    }
  }

  const double inverse = inverse_norm(squares);
  Keeper<1, 31> keeper(search, first_column + threadIdx.x);
  UNROLL for (int i = 0; i < OWN; ++i)
    if (i < queries) keeper.keep(search.query_at(first_query + i), {Pairs::finish(sums[i], inverse)});
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const Search& search = parameters.search;
  await_earlier_kernels();
  if constexpr (HAS_TILES)
    for (u32 tile = blockIdx.x; tile < tiles_down(search) * ceil_div<u32>(search.columns, TILE); tile += gridDim.x) scan_tile(parameters, tile);
  const u32 first_query = tiles_down(search) * TILE, down = ceil_div<u32>(larger<int>(search.query_count() - first_query, 0), OWN);
  for (u32 strip = blockIdx.x; strip < down * ceil_div<u32>(search.columns, THREADS); strip += gridDim.x)
    scan_strip(parameters, first_query + strip % down * OWN, strip / down * THREADS);
}
