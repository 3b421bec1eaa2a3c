/* The work of each task, shared by every contender of residency_disk.py. */

#include <math.h>
#include <stddef.h>

/* With many rounds the block is read again from the core's cache, which only costs time. */
double sum_block(const double *block, size_t count, int rounds) {
  double sum = 0;
  for (int round = 0; round < rounds; round++)
    for (size_t at = 0; at < count; at++) sum += block[at] * (round + 1);
  return sum;
}

void add_to_block(double *block, size_t count, int rounds) {
  for (int round = 0; round < rounds; round++) {
    for (size_t at = 0; at < count; at++) block[at] += 1;
    __asm__ volatile("" ::: "memory");
  }
}

void fill_block(double *block, size_t count) {
  for (size_t at = 0; at < count; at++) block[at] = 1;
}

/* Tile (i, j) of a positive definite matrix. Tiles are n x n, by rows. */
void fill_tile(double *tile, int n, int i, int j) {
  for (int y = 0; y < n; y++)
    for (int x = 0; x < n; x++) {
      double distance = fabs((double)(i - j) * n + y - x);
      tile[y * n + x] = 1 / (1 + distance) + (distance == 0);
    }
}

/* LAPACK and BLAS see a tile by columns, and so transposed. */
void dpotrf_(const char *, const int *, double *, const int *, int *);
void dtrsm_(const char *, const char *, const char *, const char *, const int *, const int *,
            const double *, const double *, const int *, double *, const int *);
void dgemm_(const char *, const char *, const int *, const int *, const int *, const double *,
            const double *, const int *, const double *, const int *, const double *, double *,
            const int *);

static const double ONE = 1, MINUS_ONE = -1;

void factor_tile(double *a, int n) {
  int info;
  dpotrf_("U", &n, a, &n, &info);
}

void solve_tile(const double *l, double *b, int n) {
  dtrsm_("L", "U", "T", "N", &n, &n, &ONE, l, &n, b, &n);
}

void update_tile(const double *a, const double *b, double *c, int n) {
  dgemm_("T", "N", &n, &n, &n, &MINUS_ONE, b, &n, a, &n, &ONE, c, &n);
}
