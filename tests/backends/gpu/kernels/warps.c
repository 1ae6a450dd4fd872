/* What the lanes of a warp do together: matrix instructions, and NVIDIA's loads for them.
 *
 * Layouts are the formulas of the PTX manual ("Matrix Fragments for mma.m16n8k16" and "m16n8k8") and
 * of AMD's matrix instruction calculator. The arithmetic is in doubles, where every step is exact.
 * Neither shares anything with the targets' records or the interpreter. `machine.c` includes this.
 */
#include <math.h>

enum { F16, BF16, TF32 };
enum { NVIDIA, MI200, MI300 };
enum { NO_EXPONENT = -10000 };

typedef struct { int32_t family, format, block, grid_bits, lowest_exponent; } Unit;
typedef struct { uint32_t a[4], b[2]; float c[4]; } Registers;
typedef struct { double value; int exponent; } Number;

static double power(int exponent) {
    union { uint64_t bits; double value; } two = {(uint64_t)(exponent + 1023) << 52};
    return two.value;
}

/* Element `i` of a fragment. A subnormal counts at the smallest normal exponent. */
static Number element(const uint32_t *words, int i, int format) {
    int width = format == F16 ? 5 : 8, fraction = format == BF16 ? 7 : 10, top = (1 << width) - 1;
    uint32_t code = format == TF32 ? words[i] >> 13 : words[i / 2] >> i % 2 * 16 & 0xFFFF;
    int field = code >> fraction & top, steps = code & ((1 << fraction) - 1);
    int exponent = (field ? field : 1) - top / 2;
    double size = (steps + (field ? 1 << fraction : 0)) * power(exponent - fraction);
    if (field == top) size = steps ? NAN : INFINITY;
    return (Number){code >> (width + fraction) ? -size : size, size ? exponent : NO_EXPONENT};
}

static int larger(int a, int b) { return a > b ? a : b; }
static int exponent_of(float x) { return x ? larger(ilogbf(x), -126) : NO_EXPONENT; }

static double cut(double x, int last_bit, double (*direction)(double)) {
    return direction(x * power(-last_bit)) * power(last_bit);
}

static double flushed(double x, int exponent) { return fabs(x) < power(exponent) ? 0 : x; }

static float mi200_block(const Unit *unit, const Number *a, const Number *b, float c) {
    int least = unit->format == F16 ? -14 : -126;
    float p[4];
    for (int k = 0; k < 4; k++)
        p[k] = flushed(flushed(a[k].value, least) * flushed(b[k].value, least), -126);
    float low = flushed(p[0] + p[1], -126), high = flushed(p[2] + p[3], -126);
    return flushed((float)flushed(c, -126) + (float)flushed(low + high, -126), -126);
}

static float aligned_block(const Unit *unit, const Number *a, const Number *b, float c) {
    double plain = c, sum = 0;
    int largest = unit->lowest_exponent;
    for (int k = 0; k < unit->block; k++) {
        double product = a[k].value * b[k].value;
        plain += unit->family == MI300 && fabs(product) >= 0x1p128 ? product * INFINITY : product;
        largest = larger(largest, a[k].exponent + b[k].exponent);
    }
    if (!isfinite(plain)) return plain;
    int overall = larger(largest, exponent_of(c));
    int last_bit = (unit->family == MI300 ? largest : overall) - unit->grid_bits;
    double scale = power(-last_bit);
    for (int k = 0; k < unit->block; k++) sum += (int64_t)(a[k].value * b[k].value * scale);
    sum *= power(last_bit);
    if (unit->family == MI300) return cut(sum, overall - 31, floor) + cut(c, overall - 24, floor);
    sum += cut(c, last_bit, trunc);
    if (fabs(sum) >= 0x1p128) return sum * INFINITY;
    return sum ? cut(sum, larger(ilogb(sum), -126) - 23, trunc) : 0;
}

static float total(const Unit *unit, const Number *a, const Number *b, float c, int depth) {
    for (int k = 0; k < depth; k += unit->block)
        c = (unit->family == MI200 ? mi200_block : aligned_block)(unit, a + k, b + k, c) + 0.0f;
    union { uint32_t bits; float value; } nan = {0x7FFFFFFF};
    return isnan(c) && unit->family == NVIDIA ? nan.value : c;
}

static void mma(const Unit *unit, Registers **lanes) {
    Number a[16][16], b[8][16];
    int is_tf32 = unit->format == TF32;
    for (int lane = 0; lane < 32; lane++) {
        int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < (is_tf32 ? 4 : 8); i++) {
            int is_upper = is_tf32 ? i == 0 || i == 2 : i < 2 || (4 <= i && i < 6);
            int column = is_tf32 ? in_group + 4 * (i >= 2) : in_group * 2 + (i & 1) + 8 * (i >= 4);
            a[is_upper ? group : group + 8][column] = element(lanes[lane]->a, i, unit->format);
        }
        for (int i = 0; i < (is_tf32 ? 2 : 4); i++) {
            int row = is_tf32 ? in_group + 4 * i : in_group * 2 + (i & 1) + 8 * (i >= 2);
            b[group][row] = element(lanes[lane]->b, i, unit->format);
        }
    }
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) {
            int row = (lane >> 2) + 8 * (i >= 2), column = lane % 4 * 2 + (i & 1);
            lanes[lane]->c[i] = total(unit, a[row], b[column], lanes[lane]->c[i], is_tf32 ? 8 : 16);
        }
}

/* AMD's formulas go the other way: from an element to its lane and its item there. */
static void mfma(const Unit *unit, Registers **lanes) {
    Number a[16][16], b[16][16];
    for (int line = 0; line < 16; line++)
        for (int k = 0; k < 16; k++) {
            a[line][k] = element(lanes[line + 16 * (k / 4)]->a, k % 4, unit->format);
            b[line][k] = element(lanes[line + 16 * (k / 4)]->b, k % 4, unit->format);
        }
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) {
            float *c = lanes[j + 16 * (i / 4)]->c + i % 4;
            *c = total(unit, a[i], b[j], *c, 16);
        }
}

void simulated_multiply(const Unit *unit, Registers *own) {
    static Registers *offered[MOST_THREADS];
    int lanes = unit->family == NVIDIA ? 32 : 64;
    if (block_size % lanes) fail("a matrix instruction in part of a warp");
    offered[thread] = own;
    yield(MEETING);
    if (thread % lanes == 0) (unit->family == NVIDIA ? mma : mfma)(unit, offered + thread);
}

/* `ldmatrix.x4`: lanes 8m to 8m + 7 name the rows of matrix m, and four lanes share each row. */
void simulated_load_matrices(const uint16_t *row, int is_transposed, uint16_t *result) {
    static uint16_t rows[2][MOST_THREADS][8];
    static int banks[2][MOST_THREADS];
    int side = meetings % 2, lane = thread % 32; /* Others may be at the next one already. */
    simulated_access((int64_t)row, 16, 16, 1, 0);
    memcpy(rows[side][thread], row, 16);
    banks[side][thread] = (int64_t)row / 16 % 8;
    for (int other = thread & -8; other < thread; other++)
        if (banks[side][other] == banks[side][thread]) fail("a conflict between banks");
    yield(MEETING);
    for (int m = 0; m < 4; m++)
        for (int half = 0; half < 2; half++) {
            uint16_t(*matrix)[8] = rows[side] + thread - lane + 8 * m;
            int across = lane % 4 * 2 + half;
            result[2 * m + half] = is_transposed ? matrix[across][lane / 4] : matrix[lane / 4][across];
        }
}

/* `cp.async` may land at any time until its group is waited for. Until then nobody may touch it. */
void simulated_copy(char *to, const char *from, int32_t bytes) {
    Copies *own = copies + thread;
    if (bytes < 0 || bytes > 16 || own->count == MOST_COPIES) fail("a copy of too much");
    if (bytes) simulated_access((int64_t)from, bytes, 16, 0, 0);
    simulated_access((int64_t)to, 16, 16, 1, 1);
    mark_in_flight(to, 1);
    memcpy(memset(to, 0, 16), from, bytes);
    own->places[own->count] = to, own->groups[own->count++] = own->committed;
}

void simulated_commit(void) { copies[thread].committed++; }

void simulated_wait(int32_t pending) {
    Copies *own = copies + thread;
    int kept = 0;
    for (int at = 0; at < own->count; at++) {
        if (own->groups[at] >= own->committed - pending) {
            own->places[kept] = own->places[at], own->groups[kept++] = own->groups[at];
            continue;
        }
        mark_in_flight(own->places[at], 0);
        simulated_access((int64_t)own->places[at], 16, 16, 1, 1);
    }
    own->count = kept;
}
