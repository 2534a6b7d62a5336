// One pass that reads any format with any strides and writes another: it widens, scales, rounds, packs, pads and transposes.
// A thread converts runs of WIDTH elements along a row. Neighbouring threads follow the source's contiguous axis.
#include "common/scales.cuh"
#include "common/stochastic.cuh"

struct Parameters {
  Matrix source, destination;
  Scales scales;
  Dice dice;
  Batch batch;
  i64 rows, columns, fast_blocks, slow_blocks;
};

using SourceRun = Run<SourceFormat, WIDTH>;
using DestinationRun = Run<DestinationFormat, WIDTH>;

INLINE SourceRun read(const Matrix& source, const char* start, i64 row, i64 column, int count) {
  SourceRun run = {};
  if constexpr (READS_RUNS) {
    constexpr int UNIT = common_unit(SOURCE_ALIGNMENT, SourceRun::bytes);
    const char* at = start + row * source.row_stride + (column * SourceFormat::bits >> 3);
    if (count == WIDTH) run = SourceRun::load<UNIT>(at);
    else run = SourceRun::load<common_unit(UNIT, SourceFormat::bytes)>(at, ceil_div(count * SourceFormat::bits, 8));
    if (SourceFormat::bits == 1 && source.big_bit_order)
      UNROLL for (u32& word : run.words) word = __byte_perm(__brev(word), 0, 0x0123);
  } else {
    // Past the edge the last element repeats, which keeps the loads free of branches.
    UNROLL for (int i = 0; i < WIDTH; ++i)
      run.put(i, source.load<SourceFormat, SOURCE_ALIGNMENT>(start, row, column + smaller(i, count - 1)));
  }
  return run;
}

// The scales of one run.
template <class S> class RunScales {
  using Reader = ScaleReader<S, Real>;
  // Runs start on multiples of WIDTH, so this many neighbours always share a block.
  static constexpr int SHARING = S::group_axis == -1 ? 1 : S::block_columns == WHOLE_AXIS ? WIDTH : common_unit(S::block_columns, WIDTH);

  typename Reader::Codes codes[WIDTH / SHARING];
  Real global_scale;

 public:
  INLINE void load(const Parameters& parameters, u32 batch, i64 row, i64 column, int count) {
    const Reader reader(parameters.scales, parameters.batch, batch);
    UNROLL for (int i = 0; i < WIDTH; i += SHARING) codes[i / SHARING] = reader.load(row, column + smaller(i, count - 1));
    global_scale = reader.global_scale();
  }

  template <class T> INLINE auto apply(T x, int i) const {
    if constexpr (S::any) return Reader::apply(x, codes[i / SHARING], global_scale);
    else return x;
  }
};

// `draw(i)` is the random number of the run's element i.
template <class To, class From, class S, class Draw>
INLINE Run<To, WIDTH> converted(const Run<From, WIDTH>& run, const RunScales<S>& scales, Draw draw) {
  if constexpr (COPIES) {
    return run;
  } else if constexpr (S::any || IS_STOCHASTIC) {
    const auto value = [&](int i) {
      const auto x = scales.apply(decode<From>(run.get(i)), i);
      if constexpr (IS_STOCHASTIC && !is_complex<Value<From>>) return choose_neighbour<To, PRECISION, LEAST_EXPONENT>(x, draw(i));
      else return x;
    };
    Run<To, WIDTH> values = {};
    UNROLL for (int i = 0; i < WIDTH; i += 2) values.encode_pair(i, value(i), value(i + 1));
    return values;
  } else {
    return transcode<To, WIDTH>(run);
  }
}

INLINE void write(const Matrix& destination, char* start, i64 row, i64 column, const DestinationRun& run, int count) {
  if (WRITES_RUNS && count == WIDTH) {
    char* at = start + row * destination.row_stride + (column * DestinationFormat::bits >> 3);
    run.store<common_unit(DESTINATION_ALIGNMENT, DestinationRun::bytes)>(at);
  } else {
    destination.store<DESTINATION_ALIGNMENT>(start, row, column, run, count);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const u32 fast_blocks = parameters.fast_blocks, slow_blocks = parameters.slow_blocks;
  const u32 batch = blockIdx.x / fast_blocks / slow_blocks;
  const i64 fast = i64(blockIdx.x % fast_blocks) * blockDim.x + threadIdx.x;
  const i64 slow = i64(blockIdx.x / fast_blocks % slow_blocks) * blockDim.y + threadIdx.y;
  const i64 first_row = (ROWS_ARE_FAST ? fast : slow) * HEIGHT, column = (ROWS_ARE_FAST ? slow : fast) * WIDTH;
  const char* source = parameters.source.start(parameters.batch, batch);
  char* destination = parameters.destination.start(parameters.batch, batch);
  await_earlier_kernels();
  if (first_row >= parameters.rows || column >= parameters.columns) return;

  // All loads come first, so that enough bytes are in flight.
  const int count = smaller<i64>(WIDTH, parameters.columns - column);
  SourceRun runs[HEIGHT];
  RunScales<SourceScaling> scales[HEIGHT];
  UNROLL for (int i = 0; i < HEIGHT; ++i) {
    const i64 row = smaller(first_row + i, parameters.rows - 1);
    runs[i] = read(parameters.source, source, row, column, count);
    scales[i].load(parameters, batch, row, column, count);
  }
  UNROLL for (int i = 0; i < HEIGHT; ++i) {
    const i64 row = first_row + i;
    const Draws draw = parameters.dice.draws_from(parameters.batch, batch, row, column);
    if (row < parameters.rows)
      write(parameters.destination, destination, row, column, converted<DestinationFormat>(runs[i], scales[i], draw), count);
  }
}
