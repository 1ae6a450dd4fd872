/* A GPU, as far as its kernels can tell: blocks of threads, barriers and shared memory.
 *
 * Each thread of a block is a coroutine that runs until its next barrier, or until it meets its warp
 * for an instruction. Every access to memory is checked, so a fault shows in any order of threads.
 */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 256, STACK_BYTES = 1 << 18, MOST_COPIES = 64, SEVERAL = -1 };
enum { FINISHED = -1, MEETING = -2 }; /* Where a thread may stop, besides the barriers. */
enum { READ_ONLY, WRITABLE, SHARED, STATUS };

/* Who last used an element, and in which phase. A phase ends at a barrier or with its block. */
typedef struct { int64_t writer, written, reader, read, is_in_flight; } History;
typedef struct { int64_t start, bytes, item_bytes, kind; History *history; } Region;
typedef struct { char *places[MOST_COPIES]; int groups[MOST_COPIES], count, committed; } Copies;

static jmp_buf scheduler, threads[MOST_THREADS];
static void (*kernel)(int64_t *);
static int64_t *arguments, region_count, block, block_size, phase, first_phase, meetings;
static Copies copies[MOST_THREADS];
static Region *regions;
static int thread, stopped_at[MOST_THREADS], has_threads;
static const char *fault;

static void yield(int place) {
    stopped_at[thread] = place;
    if (!_setjmp(threads[thread])) _longjmp(scheduler, 1);
}

static void fail(const char *what) {
    fault = what;
    has_threads = 0; /* They are left in the middle of this kernel. */
    _longjmp(scheduler, 1);
}

static void serve(void) {
    for (;;) {
        yield(FINISHED);
        kernel(arguments);
    }
}

static void start_threads(void) {
    static char stacks[MOST_THREADS][STACK_BYTES];
    static ucontext_t context;
    for (thread = 0; thread < MOST_THREADS; thread++) {
        getcontext(&context);
        context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
        makecontext(&context, serve, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    has_threads = 1;
}

static void run_block(void) {
    first_phase = phase + 1;
    stopped_at[0] = FINISHED;
    for (thread = 0; thread < block_size; thread++) copies[thread].count = 0;
    do {
        stopped_at[0] == MEETING ? meetings++ : phase++; /* A meeting orders no memory. */
        for (thread = 0; thread < block_size && !fault; thread++) {
            if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
            if (!fault && stopped_at[thread] == FINISHED && copies[thread].count)
                fault = "a copy that outlasts its block", has_threads = 0;
            if (!fault && stopped_at[thread] != stopped_at[0]) {
                fault = "threads that do not reach the same barrier";
                has_threads = 0;
            }
        }
    } while (!fault && stopped_at[0] != FINISHED);
}

/* Returns what went wrong, or nothing. */
const char *simulated_launch(void (*entry)(int64_t *), int64_t *words, int64_t grid, int64_t size,
                             Region *memory, int64_t count) {
    if (size > MOST_THREADS) return "a block that is too large";
    if (!has_threads) start_threads();
    kernel = entry, arguments = words, block_size = size, regions = memory, region_count = count;
    fault = NULL, phase = 0;
    for (Region *each = regions; each < regions + count; each++)
        if (each->kind != READ_ONLY)
            each->history = calloc(each->bytes / each->item_bytes + 1, sizeof(History));
    for (block = 0; block < grid && !fault; block++) run_block();
    for (Region *each = regions; each < regions + count; each++) free(each->history);
    return fault;
}

int64_t simulated_thread_index(void) { return thread; }
int64_t simulated_block_index(void) { return block; }
void simulated_barrier(int place) { yield(place); }

static void note(History *element, int is_shared, int writes) {
    /* Our barriers order only shared memory, so global memory has one phase in a launch. */
    int64_t me = block * block_size + thread, now = is_shared ? phase : 1;
    if (element->is_in_flight) fail("a use of shared memory that a copy is still filling");
    int races = element->written == now && element->writer != me;
    races |= writes && element->read == now && element->reader != me;
    if (races) fail(is_shared ? "a race in shared memory" : "a race in global memory");
    if (writes) {
        element->writer = me, element->written = now;
        return;
    }
    if (is_shared && element->written < first_phase) fail("a read of unwritten shared memory");
    element->reader = element->read == now && element->reader != me ? SEVERAL : me;
    element->read = now;
}

void simulated_access(int64_t address, int64_t bytes, int64_t alignment, int is_shared, int writes) {
    if (address % alignment) fail("an access out of alignment");
    for (Region *each = regions; each < regions + region_count; each++) {
        int64_t first = address - each->start;
        if (first < 0 || first + bytes > each->bytes || is_shared != (each->kind == SHARED)) continue;
        if (writes && each->kind == READ_ONLY) fail("a write to an input or a weight");
        if (each->kind == WRITABLE || each->kind == SHARED)
            for (int64_t at = first; at < first + bytes; at += each->item_bytes)
                note(each->history + at / each->item_bytes, is_shared, writes);
        return;
    }
    fail("an access out of bounds");
}

static void mark_in_flight(char *place, int is_in_flight) {
    for (Region *each = regions; each < regions + region_count; each++) {
        int64_t first = (int64_t)place - each->start;
        if (each->kind == SHARED && first >= 0 && first < each->bytes)
            for (int64_t at = first; at < first + 16; at += each->item_bytes)
                each->history[at / each->item_bytes].is_in_flight = is_in_flight;
    }
}

#include "warps.c"
