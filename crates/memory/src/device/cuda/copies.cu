// Scattered copies. A warp copies one tile at a time.
//
// The tables are in host memory, where a read takes microseconds. So each lane of a warp looks up
// one tile of a group, and the warp then copies the group's tiles in turn.

typedef unsigned long long u64;

constexpr unsigned WARP = 32;
constexpr unsigned ALL = 0xffffffff;
// Loads that each lane has in flight.
constexpr unsigned DEPTH = 8;

struct Tile {
  u64 to, from;
  unsigned len;
};

// The two addresses must be equally far from the alignment of `Word`.
template <typename Word>
__device__ __forceinline__ void copy_as(Tile tile, unsigned lane) {
  auto to = (unsigned char*)tile.to;
  auto from = (const unsigned char*)tile.from;
  unsigned head = min(tile.len, (unsigned)(-tile.to % sizeof(Word)));
  unsigned words = (tile.len - head) / sizeof(Word);
  unsigned tail = head + words * sizeof(Word);
  if (lane < head) to[lane] = from[lane];
  if (tail + lane < tile.len) to[tail + lane] = from[tail + lane];

  auto to_words = (Word*)(to + head);
  auto from_words = (const Word*)(from + head);
#pragma unroll 1
  for (unsigned first = lane; first < words; first += DEPTH * WARP) {
    Word held[DEPTH];
#pragma unroll
    for (unsigned i = 0; i < DEPTH; i++)
      if (first + i * WARP < words) held[i] = __ldcs(from_words + first + i * WARP);
#pragma unroll
    for (unsigned i = 0; i < DEPTH; i++)
      if (first + i * WARP < words) __stcs(to_words + first + i * WARP, held[i]);
  }
}

template <typename LookUp>
__device__ __forceinline__ void copy_tiles(u64 tiles, unsigned group, LookUp look_up) {
  unsigned lane = threadIdx.x % WARP;
  u64 warp = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
  u64 warps = gridDim.x * blockDim.x / WARP;
  for (u64 first = warp * group; first < tiles; first += warps * group) {
    unsigned count = min((u64)group, tiles - first);
    Tile own = lane < count ? look_up(first + lane) : Tile{};
#pragma unroll 1
    for (unsigned i = 0; i < count; i++) {
      Tile tile = {__shfl_sync(ALL, own.to, i), __shfl_sync(ALL, own.from, i),
                   __shfl_sync(ALL, own.len, i)};
      unsigned apart = tile.to ^ tile.from;
      if (apart % 16 == 0) copy_as<uint4>(tile, lane);
      else if (apart % 4 == 0) copy_as<unsigned>(tile, lane);
      else if (apart % 2 == 0) copy_as<unsigned short>(tile, lane);
      else copy_as<unsigned char>(tile, lane);
    }
  }
}

// `table` has the destination's and the source's address of block 0 for each pair of tensors, and
// then a word for each block: the destination's index in its low half and the source's in its high.
extern "C" __global__ void __launch_bounds__(256, 2)
    copy_blocks(const u64* table, u64 pairs, u64 blocks, u64 size, u64 to_stride, u64 from_stride,
                u64 tile_bytes, u64 group) {
  u64 tiles_each = (size + tile_bytes - 1) / tile_bytes;
  copy_tiles(pairs * blocks * tiles_each, group, [&](u64 tile) {
    u64 block = tile / tiles_each, pair = block / blocks;
    u64 at = (tile - block * tiles_each) * tile_bytes;
    u64 word = table[2 * pairs + block - pair * blocks];
    return Tile{table[2 * pair] + (word & ALL) * to_stride + at,
                table[2 * pair + 1] + (word >> 32) * from_stride + at,
                (unsigned)min(tile_bytes, size - at)};
  });
}

// `table` has a destination, a source and a length for each tile.
extern "C" __global__ void __launch_bounds__(256, 2)
    copy_spans(const u64* table, u64 tiles, u64 group) {
  copy_tiles(tiles, group, [&](u64 tile) {
    return Tile{table[3 * tile], table[3 * tile + 1], (unsigned)table[3 * tile + 2]};
  });
}
