// Attention for one new token in each row, in float32. It reads the keys and values where they lie in the cache.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#if defined(__AVX512F__)
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#else
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#endif
// A tile of sums stays in registers: QUERIES times TOKENS of them for the scores, and times VECTORS for the outputs.
#define QUERIES (LANES / 4)
#define TOKENS 4
#define VECTORS 4
_Static_assert(QUERIES * TOKENS == LANES, "a tile of scores is totalled into one vector");
#define LINE 16  // floats in a cache line
#define AHEAD 8  // tokens to fetch early, since the CPU cannot guess where the next slot lies

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));
typedef int32_t integers __attribute__((vector_size(LANES * sizeof(int32_t))));
#define AT(pointer) (*(vector *)(pointer))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#endif

// A tile that reaches past the last query, token or vector repeats that one.
static inline int64_t within(int64_t index, int64_t count) { return index < count ? index : count - 1; }

// Lane i of the result is the total of v[i]. Each round adds neighbouring lanes, and so halves the number of vectors.
static inline vector totals(vector v[LANES]) {
  UNROLLED for (int count = LANES / 2; count > 0; count /= 2)
    UNROLLED for (int i = 0; i < count; i++)
      v[i] = SHUFFLE(v[2 * i], v[2 * i + 1], EVEN) + SHUFFLE(v[2 * i], v[2 * i + 1], ODD);
  return v[0];
}

static inline vector larger(vector a, vector b) {
  const integers is_a = a > b;
  return (vector)(((integers)a & is_a) | ((integers)b & ~is_a));
}

// e^x = 2^n e^r for x <= 0, with Taylor's series for e^r. NaN stays NaN.
static inline vector exp_of_negative(vector x) {
  x = larger((vector){0} - 80, x);
  const integers exponent = __builtin_convertvector(x * 1.44269504f - 0.5f, integers);
  const vector n = __builtin_convertvector(exponent, vector);
  const vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, so that the first product is exact
  const vector tail = 1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f));
  const vector series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * tail))));
  return series * (vector)((exponent + 127) << 23);
}

// Turns scores into weights that add up to 1, and returns their log-sum-exp. It needs room for a whole last vector.
static float softmax(float *scores, int64_t length, float scale, float soft_cap) {
  if (soft_cap) {
    for (int64_t t = 0; t < length; t++) scores[t] = tanhf(scores[t] * scale / soft_cap);
    scale = soft_cap;
  }
  AT(scores + length) = (vector){0} - INFINITY;
  vector tops = AT(scores), sums = {0};
  float top = -INFINITY, sum = 0;
  for (int64_t t = 0; t < length; t += LANES) tops = larger(AT(scores + t), tops);
  for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
  for (int64_t t = 0; t < length; t += LANES) sums += AT(scores + t) = exp_of_negative((AT(scores + t) - top) * scale);
  for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
  for (int64_t t = 0; t < length; t += LANES) AT(scores + t) *= 1 / sum;
  return top * scale + logf(sum);
}

// One row's tokens in the cache of one key head. Each is its key and then its value.
typedef struct {
  const float *cache;
  const int64_t *slots;
  int64_t length, key_width, value_width;
} Tokens;

static inline const float *token_at(Tokens tokens, int64_t t) {
  return tokens.cache + tokens.slots[within(t, tokens.length)] * (tokens.key_width + tokens.value_width);
}

// Scores up to QUERIES queries against all keys. scores: [QUERIES, stride], with room for a whole last tile.
static void score(const float *query, int64_t queries, Tokens tokens, float *scores, int64_t stride) {
  const float *own[QUERIES];
  for (int q = 0; q < QUERIES; q++) own[q] = query + within(q, queries) * tokens.key_width;
  for (int64_t t = 0; t < tokens.length; t += TOKENS) {
    const float *key[TOKENS];
    UNROLLED for (int i = 0; i < TOKENS; i++) {
      key[i] = token_at(tokens, t + i);
      const float *later = token_at(tokens, t + i + AHEAD);
      for (int64_t d = 0; d < tokens.key_width + tokens.value_width; d += LINE) __builtin_prefetch(later + d, 0, 2);
    }
    vector sums[QUERIES * TOKENS] = {0};
    for (int64_t d = 0; d < tokens.key_width; d += LANES)
      UNROLLED for (int q = 0; q < QUERIES; q++)
        UNROLLED for (int i = 0; i < TOKENS; i++) sums[q * TOKENS + i] += AT(own[q] + d) * AT(key[i] + d);
    const vector tile = totals(sums);
    UNROLLED for (int q = 0; q < QUERIES; q++)
      __builtin_memcpy(scores + q * stride + t, (const float *)&tile + q * TOKENS, TOKENS * sizeof(float));
  }
}

// Adds up the values by the weights of up to QUERIES queries. output: [queries, value width].
static void mix(const float *weights, int64_t stride, int64_t queries, Tokens tokens, float *output) {
  const int64_t vectors = tokens.value_width / LANES;
  for (int64_t first = 0; first < vectors; first += VECTORS) {
    int64_t offsets[VECTORS];
    for (int v = 0; v < VECTORS; v++) offsets[v] = within(first + v, vectors) * LANES;
    vector sums[QUERIES][VECTORS] = {0};
    for (int64_t t = 0; t < tokens.length; t++) {
      const float *value = token_at(tokens, t) + tokens.key_width;
      UNROLLED for (int q = 0; q < QUERIES; q++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[q][v] += weights[q * stride + t] * AT(value + offsets[v]);
    }
    UNROLLED for (int q = 0; q < QUERIES; q++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        if (q < queries) AT(output + q * tokens.value_width + offsets[v]) = sums[q][v];
  }
}

// query: [rows, heads, queries, key width]. cache: [heads, size, key width + value width]. Widths are multiples of 16.
// A row attends to slots[starts[row]:stops[row]]. A soft cap of 0 is none.
// output: [rows, heads, queries, value width]. logsumexp: [rows, heads, queries]. Returns 1 if memory ran out.
int decode_attention(
    const float *query, const float *cache, const int64_t *slots, const int64_t *starts, const int64_t *stops,
    float *output, float *logsumexp, int64_t rows, int64_t heads, int64_t queries, int64_t size, int64_t key_width,
    int64_t value_width, float scale, float soft_cap, int threads) {
  int failed = 0;
  // Head by head, so that a shared prefix stays in the CPU's cache from one row to the next.
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(| : failed)
  for (int64_t task = 0; task < heads * rows; task++) {
    const int64_t head = task / rows, row = task % rows, first = (row * heads + head) * queries;
    const Tokens tokens = {
        cache + head * size * (key_width + value_width), slots + starts[row], stops[row] - starts[row], key_width,
        value_width};
    const int64_t stride = tokens.length + LANES;
    float *weights = malloc(QUERIES * stride * sizeof(float));
    for (int64_t start = first; weights && start < first + queries; start += QUERIES) {
      const int64_t left = first + queries - start, count = left < QUERIES ? left : QUERIES;
      score(query + start * key_width, count, tokens, weights, stride);
      for (int64_t q = 0; q < count; q++)
        logsumexp[start + q] = softmax(weights + q * stride, tokens.length, scale, soft_cap);
      mix(weights, stride, count, tokens, output + start * value_width);
    }
    failed |= !weights;
    free(weights);
  }
  return failed;
}
