// Spreading and summing rows. A block of threads takes one group of a fan at a time.
//
// The tables are in host memory, where a read takes microseconds. So a block first copies its
// group's part of them to shared memory, while the other blocks of its processor move rows.

typedef unsigned long long u64;
typedef unsigned short u16;

constexpr unsigned THREADS = 128, WARP = 32, MAX_FAN = 256, ALL = 0xffffffff;

// Both kernels take these arguments. A table that is not given is null.
#define ARGUMENTS                                                                                \
  u64 element, u64 row_bytes, u64 address_bits, u64 groups, const unsigned *starts,              \
      const unsigned *rows, const float *weights, const u64 *addresses, const unsigned *marks,   \
      u64 origin, u64 to, u64 from, float *products

struct Bf16 {
  typedef u16 Bits;
  static __device__ float widen(u16 bits) { return __uint_as_float((unsigned)bits << 16); }
  static __device__ u16 narrow(float value) {
    unsigned bits = __float_as_uint(value);
    return (value != value ? bits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct F16 {
  typedef u16 Bits;
  static __device__ float widen(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static __device__ u16 narrow(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct F32 {
  typedef float Bits;
  static __device__ float widen(float bits) { return bits; }
  static __device__ float narrow(float value) { return value; }
};

// What a thread moves at once: 16 bytes where every row is aligned to that, and else one element.
template <typename E, typename Word>
struct Piece {
  static constexpr unsigned COUNT = sizeof(Word) / sizeof(typename E::Bits);
  union {
    Word word;
    typename E::Bits bits[COUNT];
  };

  static __device__ Piece load(u64 address) { return {__ldg((const Word*)address)}; }
  __device__ void store(u64 address) const { __stcs((Word*)address, word); }
  __device__ float operator[](unsigned i) const { return E::widen(bits[i]); }
  __device__ void set(unsigned i, float value) { bits[i] = E::narrow(value); }
};

// One group's links.
struct Links {
  unsigned count, rows[MAX_FAN];
  float weights[MAX_FAN];

  // For the first warp alone, since each warp's read would cross the bus.
  __device__ void fetch(const unsigned* starts, u64 group, u64 origin, const unsigned* all_rows,
                        const float* all_weights) {
    unsigned start = threadIdx.x < 2 ? starts[group + threadIdx.x] - origin : 0;
    unsigned first = __shfl_sync(ALL, start, 0), links = __shfl_sync(ALL, start, 1) - first;
    if (threadIdx.x == 0) count = links;
    for (unsigned i = threadIdx.x; i < links; i += WARP) {
      unsigned row = all_rows[first + i];
      weights[i] = all_weights ? all_weights[first + i] : 1.0f;
      rows[i] = row;
    }
  }
};

#define EACH(i) _Pragma("unroll") for (unsigned i = 0; i < P::COUNT; i++)
#define ALONG(at) \
  for (u64 at = threadIdx.x * sizeof(P); at < row_bytes; at += THREADS * sizeof(P))

template <typename P>
__device__ void spread(const Links& links, u64 row_bytes, u64 source, u64 to, bool is_weighted,
                       u64 factors, float* products, float* partials) {
  if (!is_weighted && !products) {
#pragma unroll 2
    ALONG(at) {
      P piece = P::load(source + at);
#pragma unroll 1
      for (unsigned link = 0; link < links.count; link++)
        piece.store(to + links.rows[link] * row_bytes + at);
    }
    return;
  }
  for (unsigned link = 0; link < links.count; link++) {
    u64 offset = links.rows[link] * row_bytes;
    float weight = links.weights[link], product = 0;
#pragma unroll 2
    ALONG(at) {
      P piece = P::load(source + at);
      if (products) {
        P factor = P::load(factors + offset + at);
        EACH(i) product += piece[i] * factor[i];
      }
      if (is_weighted) EACH(i) piece.set(i, piece[i] * weight);
      piece.store(to + offset + at);
    }
    for (unsigned apart = WARP / 2; apart > 0; apart /= 2)
      product += __shfl_xor_sync(ALL, product, apart);
    if (threadIdx.x % WARP == 0) partials[link * (THREADS / WARP) + threadIdx.x / WARP] = product;
  }
  __syncthreads();
  for (unsigned link = threadIdx.x; products && link < links.count; link += THREADS) {
    const float* its = partials + link * (THREADS / WARP);
    products[links.rows[link]] = its[0] + its[1] + its[2] + its[3];
  }
}

template <typename P>
__device__ void sum(const Links& links, u64 row_bytes, u64 from, u64 target, const u64* addends,
                    unsigned before, unsigned all) {
#pragma unroll 1
  ALONG(at) {
    float total[P::COUNT] = {};
#pragma unroll 4
    for (unsigned link = 0; link < links.count; link++) {
      P piece = P::load(from + links.rows[link] * row_bytes + at);
      EACH(i) total[i] += piece[i] * links.weights[link];
    }
    P result;
    EACH(i) result.set(i, total[i]);
    if (all > 0) {
      EACH(i) total[i] = 0;
#pragma unroll 2
      for (unsigned addend = 0; addend <= all; addend++) {
        P piece = addend == before ? result : P::load(addends[addend - (addend > before)] + at);
        EACH(i) total[i] += piece[i];
      }
      EACH(i) result.set(i, total[i]);
    }
    result.store(target + at);
  }
}

#define CALL_AS(function, E, ...)                                       \
  if (address_bits % 16 == 0) function<Piece<E, uint4>>(__VA_ARGS__);   \
  else function<Piece<E, E::Bits>>(__VA_ARGS__);

#define CALL(function, ...)                                        \
  if (element == 0) { CALL_AS(function, Bf16, __VA_ARGS__) }       \
  else if (element == 1) { CALL_AS(function, F16, __VA_ARGS__) }   \
  else { CALL_AS(function, F32, __VA_ARGS__) }

// Group `g` has the links from `starts[g]` to `starts[g + 1]`; `rows` and `weights` begin at link
// `origin`, which is `starts[0]`. The row at `addresses[g]` goes to each link's row of `to`. If
// there are `products`, each gets the dot product of that row with the link's row of `from`.
extern "C" __global__ void __launch_bounds__(THREADS, 12) spread_rows(ARGUMENTS) {
  __shared__ Links links;
  __shared__ float partials[MAX_FAN * THREADS / WARP];
  for (u64 group = blockIdx.x; group < groups; group += gridDim.x) {
    __shared__ u64 source;
    if (threadIdx.x == WARP) source = addresses[group];
    if (threadIdx.x < WARP) links.fetch(starts, group, origin, rows, weights);
    __syncthreads();
    CALL(spread, links, row_bytes, source, to, weights != nullptr, from, products, partials)
    __syncthreads();
  }
}

// Row `g` of `to` gets the sum of its links' rows of `from`. If there are `marks`, the rows at
// `addresses` from `marks[2g]` to `marks[2g + 2]` are added, with that sum at `marks[2g + 1]`.
extern "C" __global__ void __launch_bounds__(THREADS, 10) sum_rows(ARGUMENTS) {
  __shared__ Links links;
  __shared__ u64 addends[MAX_FAN];
  __shared__ unsigned before, all;
  for (u64 group = blockIdx.x; group < groups; group += gridDim.x) {
    if (threadIdx.x < WARP) {
      links.fetch(starts, group, origin, rows, weights);
    } else if (threadIdx.x < 2 * WARP) {
      unsigned lane = threadIdx.x % WARP, mark = marks && lane < 3 ? marks[2 * group + lane] : 0;
      unsigned first = __shfl_sync(ALL, mark, 0), own = __shfl_sync(ALL, mark, 1);
      unsigned count = __shfl_sync(ALL, mark, 2) - first;
      if (lane == 0) before = own - first, all = count;
      for (unsigned i = lane; i < count; i += WARP) addends[i] = addresses[first + i];
    }
    __syncthreads();
    CALL(sum, links, row_bytes, from, to + group * row_bytes, addends, before, all)
    __syncthreads();
  }
}
