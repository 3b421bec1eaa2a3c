// What the machine does with no library in the way: one copy, a shared ring or a socket.
//
// Nothing is checked, each process has one peer, and any failure ends the process.

#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum {
    HUGE_PAGE_BYTES = 2 << 20,
    COPY_CHUNK_BYTES = 512 << 10, // What a copying thread claims at once.
    RING_BYTES = 1 << 20,
    RING_CHUNK_BYTES = 64 << 10,
    STAGE_BYTES = 256 << 10,
    STAGED_BLOCK_BYTES = 16 << 10, // Blocks up to this size reach the socket through a buffer.
    SOCKET_SPINS = 200,            // Empty polls of the socket before a sleep.
    MAX_SPANS = 1024,
};

// The same `count` blocks of `size` bytes in each tensor, seen as one run of bytes.
struct blocks {
    char *const *tensors;
    size_t tensor_count;
    const int64_t *indices;
    size_t count, size;
};

static char *const *tensors;
static size_t tensor_count;

void bare_set_tensors(char *const *addresses, size_t count) {
    tensors = addresses;
    tensor_count = count;
}

// Maps a memfd, if asked on huge pages.
char *bare_map(int fd, size_t len, int huge) {
    char *room = mmap(NULL, len + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) err(1, "mmap");
    char *start = room + -(uintptr_t)room % HUGE_PAGE_BYTES;
    if (mmap(start, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        err(1, "mmap");
    if (!huge) return start;
    for (size_t at = 0; at < len; at += HUGE_PAGE_BYTES) (void)*(volatile char *)(start + at);
    if (madvise(start, len, MADV_COLLAPSE)) warn("the bare copy runs on small pages");
    return start;
}

static size_t min(size_t a, size_t b) { return a < b ? a : b; }

static size_t total(const struct blocks *b) { return b->tensor_count * b->count * b->size; }

// The contiguous bytes from `at` to `end` or the end of their block, whichever is first.
static inline struct iovec span(const struct blocks *b, size_t at, size_t end) {
    size_t block = at / b->size, offset = at % b->size, slot = block % b->count;
    char *tensor = b->tensors[block / b->count];
    if (slot + 2 < b->count)
        for (size_t line = 0; line < min(b->size, 512); line += 64)
            __builtin_prefetch(tensor + b->indices[slot + 2] * b->size + line);
    char *start = tensor + b->indices[slot] * b->size + offset;
    return (struct iovec){start, min(b->size - offset, end - at)};
}

// Gathers `len` bytes from `at` into `buffer`, or scatters them from it.
static void stage(const struct blocks *b, size_t at, size_t len, char *buffer, bool gather) {
    for (size_t end = at + len; at < end;) {
        struct iovec s = span(b, at, end);
        memcpy(gather ? buffer : s.iov_base, gather ? s.iov_base : buffer, s.iov_len);
        at += s.iov_len;
        buffer += s.iov_len;
    }
}

// One copy: the caller has mapped the owner's tensors, and shares large work with a helper.

static char *const *mapped;
static struct blocks source, destination;
static atomic_size_t claimed;
static atomic_bool helping;
static sem_t work;

static void copy_chunks(void) {
    size_t len = total(&source), at;
    while ((at = atomic_fetch_add(&claimed, COPY_CHUNK_BYTES)) < len)
        for (size_t end = min(at + COPY_CHUNK_BYTES, len); at < end;) {
            struct iovec from = span(&source, at, end), to = span(&destination, at, end);
            memcpy(to.iov_base, from.iov_base, from.iov_len);
            at += from.iov_len;
        }
}

static void *help(void *unused) {
    for (;;) {
        if (sem_wait(&work)) continue;
        copy_chunks();
        helping = false;
    }
    return unused;
}

void bare_use_mapping(char *const *addresses) {
    pthread_t helper;
    mapped = addresses;
    sem_init(&work, 0, 0);
    if ((errno = pthread_create(&helper, NULL, help, NULL))) err(1, "pthread_create");
}

void bare_copy(int write, size_t size, size_t count, const int64_t *remote, const int64_t *local) {
    struct blocks there = {mapped, tensor_count, remote, count, size};
    struct blocks here = {tensors, tensor_count, local, count, size};
    source = write ? here : there;
    destination = write ? there : here;
    claimed = 0;
    if (total(&here) > COPY_CHUNK_BYTES) {
        helping = true;
        sem_post(&work);
    }
    copy_chunks();
    while (helping) {}
}

// A ring: one process gathers into it while the other scatters from it. The two take turns to
// send, so one ring serves both directions; each counts the bytes that it has sent and received.

static struct ring {
    char bytes[RING_BYTES];
    _Alignas(128) atomic_size_t written;
    _Alignas(128) atomic_size_t read;
} *ring;
static size_t ring_position;

void bare_use_ring(struct ring *shared) { ring = shared; }

static void ring_move(const struct blocks *b, bool send) {
    for (size_t at = 0, len = total(b); at < len;) {
        size_t offset = ring_position % RING_BYTES;
        size_t n = min(len - at, RING_CHUNK_BYTES - offset % RING_CHUNK_BYTES);
        ring_position += n;
        while (send ? ring_position > ring->read + RING_BYTES : ring_position > ring->written) {}
        stage(b, at, n, ring->bytes + offset, send);
        atomic_store_explicit(send ? &ring->written : &ring->read, ring_position,
                              memory_order_release);
        at += n;
    }
}

// A socket.

static int connection;

void bare_use_socket(int fd) { connection = fd; }

// Sends or receives some of `spans`, and returns how many bytes.
static size_t socket_io(struct iovec *spans, size_t count, bool send, bool more) {
    struct msghdr message = {.msg_iov = spans, .msg_iovlen = count};
    for (int spins = 0;; spins++) {
        ssize_t n = send ? sendmsg(connection, &message, more ? MSG_MORE : 0)
                         : recvmsg(connection, &message, spins < SOCKET_SPINS ? MSG_DONTWAIT : 0);
        if (n > 0) return n;
        if (n == 0) _Exit(0);
        if (errno != EAGAIN && errno != EINTR) err(1, "socket");
    }
}

static void socket_move(const struct blocks *b, bool send, bool more) {
    static char buffer[STAGE_BYTES];
    struct iovec spans[MAX_SPANS];
    for (size_t at = 0, len = total(b), n; at < len; at += n) {
        if (b->size <= STAGED_BLOCK_BYTES) {
            n = min(len - at, STAGE_BYTES);
            if (send) stage(b, at, n, buffer, true);
            n = socket_io(&(struct iovec){buffer, n}, 1, send, more);
            if (!send) stage(b, at, n, buffer, false);
        } else {
            size_t count = 0;
            for (size_t next = at; next < len && count < MAX_SPANS; next += spans[count++].iov_len)
                spans[count] = span(b, next, len);
            n = socket_io(spans, count, send, more);
        }
    }
}

// Over the ring or the socket: a header, the owner's indices, the payload and, for a write, one
// byte in answer.

struct header {
    size_t write, size, count;
};

static void move(const struct blocks *b, bool send, bool more) {
    if (ring) ring_move(b, send);
    else socket_move(b, send, more);
}

static void move_flat(const void *start, size_t len, bool send, bool more) {
    move(&(struct blocks){&(char *){(char *)start}, 1, &(int64_t){0}, 1, len}, send, more);
}

void bare_request(int write, size_t size, size_t count, const int64_t *remote,
                  const int64_t *local) {
    move_flat(&(struct header){write, size, count}, sizeof(struct header), true, true);
    move_flat(remote, count * sizeof *remote, true, write);
    move(&(struct blocks){tensors, tensor_count, local, count, size}, write, false);
    if (write) move_flat(&(char){0}, 1, false, false);
}

void bare_serve(void) {
    for (int64_t *indices = NULL;;) {
        struct header h;
        move_flat(&h, sizeof h, false, false);
        if (!(indices = realloc(indices, h.count * sizeof *indices))) err(1, "realloc");
        move_flat(indices, h.count * sizeof *indices, false, false);
        move(&(struct blocks){tensors, tensor_count, indices, h.count, h.size}, !h.write, false);
        if (h.write) move_flat(&(char){0}, 1, true, false);
    }
}
