/* StarPU's side of residency_disk.py, which sets its memory limit, disk and scheduler.
 *
 * residency_starpu read|write BLOCKS COUNT ROUNDS PASSES
 * residency_starpu cholesky TILES SIDE 0 0
 *
 * Prints the seconds of the timed part, and a number that shows whether the result is right. */

#include <starpu.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "residency_kernels.c"

static size_t count;
static int side, rounds;
static volatile double sink, last;

#define DATA(index) ((double *)STARPU_VECTOR_GET_PTR(buffers[index]))
#define KERNEL(name, body, arity, ...)                                                            \
  static void name##_cpu(void **buffers, void *arguments) { body; }                               \
  static struct starpu_perfmodel name##_model = {.type = STARPU_HISTORY_BASED, .symbol = #name};  \
  static struct starpu_codelet name = {                                                           \
      .cpu_funcs = {name##_cpu}, .nbuffers = arity, .modes = {__VA_ARGS__}, .model = &name##_model}

KERNEL(fill, fill_block(DATA(0), count), 1, STARPU_W);
KERNEL(sum, sink = sum_block(DATA(0), count, rounds), 1, STARPU_R);
KERNEL(add, add_to_block(DATA(0), count, rounds), 1, STARPU_RW);
KERNEL(peek, last = DATA(0)[count - 1], 1, STARPU_R);
KERNEL(make, int i; int j; starpu_codelet_unpack_args(arguments, &i, &j);
       fill_tile(DATA(0), side, i, j), 1, STARPU_W);
KERNEL(factor, factor_tile(DATA(0), side), 1, STARPU_RW);
KERNEL(solve, solve_tile(DATA(0), DATA(1), side), 2, STARPU_R, STARPU_RW);
KERNEL(update, update_tile(DATA(0), DATA(1), DATA(2), side), 3, STARPU_R, STARPU_R, STARPU_RW);

static starpu_data_handle_t *blocks;
#define TILE(i, j) blocks[(i) * ((i) + 1) / 2 + (j)]

/* With no barriers, a scheduler may run all passes over a block while it is resident. */
static void sweep(struct starpu_codelet *kernel, int total, int passes) {
  for (int at = 0; at < total * passes; at++) {
    starpu_task_insert(kernel, kernel->modes[0], blocks[at % total], 0);
    if ((at + 1) % total == 0 && !getenv("NO_BARRIERS")) starpu_task_wait_for_all();
  }
  starpu_task_wait_for_all();
}

static void cholesky(int tiles) {
  for (int k = 0; k < tiles; k++) {
    starpu_task_insert(&factor, STARPU_RW, TILE(k, k), 0);
    for (int i = k + 1; i < tiles; i++)
      starpu_task_insert(&solve, STARPU_R, TILE(k, k), STARPU_RW, TILE(i, k), 0);
    for (int i = k + 1; i < tiles; i++)
      for (int j = k + 1; j <= i; j++)
        starpu_task_insert(&update, STARPU_R, TILE(i, k), STARPU_R, TILE(j, k), STARPU_RW,
                           TILE(i, j), 0);
  }
  starpu_task_wait_for_all();
}

int main(int argc, char **argv) {
  if (argc != 6 || starpu_init(NULL)) return 1;
  int is_sweep = strcmp(argv[1], "cholesky"), tiles = atoi(argv[2]), passes = atoi(argv[5]);
  int total = is_sweep ? tiles : tiles * (tiles + 1) / 2;
  side = atoi(argv[3]), rounds = atoi(argv[4]);
  count = is_sweep ? side : side * side;
  /* Its direct back end needs whole pages. */
  starpu_malloc_set_align(4096);
  blocks = calloc(total, sizeof *blocks);
  for (int at = 0; at < total; at++)
    starpu_vector_data_register(&blocks[at], -1, 0, count, sizeof(double));

  struct starpu_codelet *kernel = strcmp(argv[1], "read") ? &add : &sum;
  if (is_sweep) {
    sweep(&fill, total, 1);
    sweep(kernel, total, 4);
  } else {
    for (int i = 0; i < tiles; i++)
      for (int j = 0; j <= i; j++)
        starpu_task_insert(&make, STARPU_W, TILE(i, j), STARPU_VALUE, &i, sizeof i, STARPU_VALUE,
                           &j, sizeof j, 0);
    starpu_task_wait_for_all();
  }
  double start = starpu_timing_now();
  if (is_sweep) sweep(kernel, total, passes);
  else cholesky(tiles);
  double seconds = (starpu_timing_now() - start) / 1e6;

  starpu_task_insert(&peek, STARPU_R, blocks[total - 1], 0);
  starpu_task_wait_for_all();
  printf("%f %.17g\n", seconds, last);
  for (int at = 0; at < total; at++) starpu_data_unregister_no_coherency(blocks[at]);
  starpu_shutdown();
}
