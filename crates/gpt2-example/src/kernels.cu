// LAYERS, HEADS, WIDTH, INNER_WIDTH, POSITIONS, VOCABULARY and EPSILON are defined from config.json.
// A block has THREADS threads, and works on the row `blockIdx.x`. That row is the token at
// `*position + blockIdx.x`, so one graph serves every position.

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define FOR_EACH(i, count) for (unsigned i = threadIdx.x; i < (count); i += THREADS)

static_assert(THREADS == 32 * 32, "`reduce` takes one value of each warp in a warp");
constexpr unsigned HEAD_WIDTH = WIDTH / HEADS;
constexpr float LOWEST = -3.4e38f;

// Combines the values of all the block's threads, and gives each the result.
template <class T, class Combine> __device__ T reduce(T value, Combine combine) {
    __shared__ T of_warp[32];
    auto across_warp = [&](T it) {
        for (int lanes = 16; lanes > 0; lanes /= 2) it = combine(it, __shfl_xor_sync(~0u, it, lanes));
        return it;
    };
    value = across_warp(value);
    __syncthreads();  // An earlier call may still be reading.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(of_warp[threadIdx.x % 32]);
}

__device__ float block_sum(float value) { return reduce(value, [](float a, float b) { return a + b; }); }
__device__ float block_max(float value) { return reduce(value, [](float a, float b) { return fmaxf(a, b); }); }

// The cache has a key and then a value for each layer, token after token. So it grows at its end.
__device__ size_t key_offset(size_t token, size_t layer) { return (token * LAYERS + layer) * 2 * WIDTH; }

KERNEL embed(float *x, const unsigned *tokens, const unsigned *position, const float *of_token,
             const float *of_position) {
    size_t token = tokens[blockIdx.x], place = *position + blockIdx.x;
    FOR_EACH(i, WIDTH) x[blockIdx.x * WIDTH + i] = of_token[token * WIDTH + i] + of_position[place * WIDTH + i];
}

KERNEL layer_norm(float *out, const float *x, const float *weight, const float *bias) {
    out += blockIdx.x * WIDTH, x += blockIdx.x * WIDTH;
    float sum = 0, squares = 0;
    FOR_EACH(i, WIDTH) sum += x[i];
    float mean = block_sum(sum) / WIDTH;
    FOR_EACH(i, WIDTH) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrtf(block_sum(squares) / WIDTH + float(EPSILON));
    FOR_EACH(i, WIDTH) out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
}

// A row of `qkv` is a query, a key and a value, which all lack their bias.
KERNEL remember(float *cache, const float *qkv, const float *bias, const unsigned *position, size_t layer) {
    cache += key_offset(*position + blockIdx.x, layer), qkv += blockIdx.x * 3 * WIDTH;
    FOR_EACH(i, 2 * WIDTH) cache[i] = qkv[WIDTH + i] + bias[WIDTH + i];
}

// The head `blockIdx.y` attends to its row's token and all before it.
KERNEL attend(float *out, const float *cache, const float *qkv, const float *bias, const unsigned *position,
              size_t layer) {
    __shared__ float query[HEAD_WIDTH], scores[POSITIONS], partial[THREADS];
    unsigned head = blockIdx.y * HEAD_WIDTH, seen = *position + blockIdx.x + 1;
    FOR_EACH(i, HEAD_WIDTH) query[i] = qkv[blockIdx.x * 3 * WIDTH + head + i] + bias[head + i];
    __syncthreads();

    float top = LOWEST, total = 0;
    FOR_EACH(token, seen) {
        const float *key = cache + key_offset(token, layer) + head;
        float dot = 0;
        for (unsigned i = 0; i < HEAD_WIDTH; i++) dot += query[i] * key[i];
        top = fmaxf(top, scores[token] = dot * rsqrtf(HEAD_WIDTH));
    }
    top = block_max(top);
    FOR_EACH(token, seen) total += scores[token] = expf(scores[token] - top);
    total = block_sum(total);

    // Several teams share the tokens. Each has a thread for each element of the head.
    constexpr unsigned TEAMS = THREADS / HEAD_WIDTH;
    unsigned team = threadIdx.x / HEAD_WIDTH, element = threadIdx.x % HEAD_WIDTH;
    float mixed = 0;
    for (unsigned token = team; team < TEAMS && token < seen; token += TEAMS)
        mixed += scores[token] * cache[key_offset(token, layer) + WIDTH + head + element];
    partial[threadIdx.x] = mixed;
    __syncthreads();
    if (team > 0) return;
    for (unsigned other = 1; other < TEAMS; other++) mixed += partial[other * HEAD_WIDTH + element];
    out[blockIdx.x * WIDTH + head + element] = mixed / total;
}

KERNEL gelu(float *x, const float *bias) {
    x += blockIdx.x * INNER_WIDTH;
    FOR_EACH(i, INNER_WIDTH) {
        float it = x[i] + bias[i];
        x[i] = 0.5f * it * (1 + tanhf(0.7978845608f * (it + 0.044715f * it * it * it)));
    }
}

KERNEL add(float *x, const float *update, const float *bias) {
    FOR_EACH(i, WIDTH) x[blockIdx.x * WIDTH + i] += update[blockIdx.x * WIDTH + i] + bias[i];
}

// Picks the first of the likeliest tokens, which is in the vocabulary even if all logits are NaN.
KERNEL choose(unsigned *token, unsigned *position, const float *logits, unsigned rows) {
    float top = LOWEST;
    FOR_EACH(i, VOCABULARY) top = fmaxf(top, logits[i]);
    top = block_max(top);
    unsigned first = VOCABULARY - 1;
    FOR_EACH(i, VOCABULARY) if (logits[i] == top) first = min(first, i);
    first = reduce(first, [](unsigned a, unsigned b) { return min(a, b); });
    if (threadIdx.x == 0) *token = first, *position += rows;
}
