/* An awkward caller. Its buffers start full of rubbish and end at an inaccessible page, and it
 * rounds upward and flushes subnormals. Each call must leave that environment as it found it. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static inline void *guarded(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), inside = (size + page - 1) / page * page;
    char *block = mmap(0, inside + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    assert(block != MAP_FAILED && mprotect(block + inside, page, PROT_NONE) == 0);
    return memset(block + inside - size, 0xA5, size);
}

static inline void *received(size_t size) {
    void *array = guarded(size);
    assert(fread(array, 1, size, stdin) == size);
    return array;
}

/* The floating-point registers. To `disturb` them is to round upward, flush, and clear flags. */
static inline uint64_t environment(int disturb) {
#if defined(__x86_64__)
    if (disturb) __builtin_ia32_ldmxcsr(0xDFC0);
    return __builtin_ia32_stmxcsr();
#elif defined(__aarch64__)
    if (disturb) __builtin_arm_wsr64("fpcr", 1 << 24 | 1 << 22), __builtin_arm_wsr64("fpsr", 0);
    return __builtin_arm_rsr64("fpcr") << 32 | __builtin_arm_rsr64("fpsr");
#elif defined(__powerpc64__)
    union { uint64_t bits; double value; } fpscr = {2};
    if (disturb) __builtin_setflm(fpscr.value);
    if (disturb) __builtin_altivec_mtvscr((__vector int){1 << 16, 1 << 16, 1 << 16, 1 << 16});
    fpscr.value = __builtin_readflm();
    return fpscr.bits << 32 | ((__vector unsigned)__builtin_altivec_mfvscr())[0];
#else
    uint64_t fcsr = 3 << 5;
    if (disturb) __asm__ volatile("fscsr %0" : : "r"(fcsr));
    __asm__ volatile("frcsr %0" : "=r"(fcsr));
    return fcsr;
#endif
}

#define CALL(call)                                 \
    do {                                           \
        uint64_t before = environment(1);          \
        int32_t status = call;                     \
        assert(environment(0) == before);          \
        fwrite(&status, sizeof status, 1, stdout); \
    } while (0)
