/* kernels.h - what a back end provides. A worker links exactly one: kernels/cpu or kernels/cuda.
 *
 * The operations are coarse, so that a back end can fuse inside them. They work on the step given
 * to device_forward and on activations that stay inside the device. Each applies the step's
 * adapters to its modules, as struct packed_module describes. They may only queue their work; a
 * failure sticks, and comes out of the next call that returns a bool.
 *
 * One thread makes all calls, except where a function says otherwise.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/config.h"
#include "kernels/layout.h"
#include "kernels/quant.h"
#include "kernels/random.h"
#include "kernels/step.h"

#ifdef __cplusplus
extern "C" {
#endif

struct device;

/* Why the last call of this thread returned false or NULL. */
const char *device_failure(void);

/* ---- Start */

struct device_info {
    char name[96];         /* the card, or the processor's instruction set in use */
    uint64_t memory_bytes; /* 0 for a CPU */
};

/* Describes up to `capacity` devices without taking memory on them. */
bool device_list(struct device_info *devices, uint32_t capacity, uint32_t *count);

/* Takes the workspace, and `weight_bytes` from which the matrices and vectors below are cut. */
struct device *device_open(const struct device_config *config, uint64_t weight_bytes);
void device_close(struct device *device);

/* Makes the device one of its config's shards, before the warm-up. `exchange` is the group's
 * device_exchange_bytes(), which were zero before the first shard joined. It may wait for the
 * others.
 *
 * From then on kernel_residual and kernel_mixture add up all shards' projections, adapters
 * included, before they add to the residual, with the same bits on every shard. Nothing else
 * differs. */
bool device_join(struct device *device, void *exchange);

/* The time that finished steps have spent on those sums, waiting included; 0 if it isn't known. */
int64_t device_exchange_us(const struct device *device);

/* In the config's weight dtype or quantized, and in whatever order suits the back end. */
struct matrix {
    void *data;
    uint32_t rows;
    uint32_t columns;
    struct quant_format quant;
};

/* These take matrix_bytes() and vector_bytes(). */
struct matrix device_matrix_new(struct device *device, uint32_t rows, uint32_t columns);
const float *device_vector_new(struct device *device, const float *values, uint32_t length);

/* Fills some rows from row-major values, which need not be aligned. Several threads may call this
 * at once for different rows. */
bool device_matrix_write(struct device *device, const struct matrix *matrix, uint32_t first_row,
                         uint32_t rows, const void *values, enum dtype dtype);

/* Some rows of a matrix, as a window on a seeded one that may be larger: element (first_row + r, c)
 * is scale * random_signed(seed, (whole_row + r) * whole_columns + whole_column + c). */
struct seeded_rows {
    uint64_t seed;
    float scale;
    uint32_t first_row;
    uint32_t rows;
    uint32_t whole_row;
    uint32_t whole_column;
    uint32_t whole_columns;
};

SHARED_INLINE float seeded_value(struct seeded_rows seeded, uint64_t r, uint32_t c)
{
    uint64_t index = (seeded.whole_row + r) * seeded.whole_columns + seeded.whole_column + c;
    return seeded.scale * random_signed(seeded.seed, index);
}

void device_matrix_randomize(struct device *device, const struct matrix *matrix,
                             struct seeded_rows seeded);

/* A quantized matrix, for a layer's projection. It takes quantized_layout_of().end bytes. A NULL
 * order leaves the columns as they are. */
struct matrix device_quantized_new(struct device *device, uint32_t rows, uint32_t columns,
                                   struct quant_format quant, const uint32_t *order);

/* Like device_matrix_write, for whole groups of MATRIX_ROW_GROUP rows and for the matrix's last. */
bool device_quantized_write(struct device *device, const struct matrix *matrix, uint32_t first_row,
                            uint32_t rows, const struct quantized_rows *from);

/* A forward pass: calls to the kernels below, the same ones every time. */
typedef void forward_pass(struct device *device, const void *model);

/* Takes whatever else running `forward` will need, such as graphs and library state. */
bool device_warm_up(struct device *device, forward_pass *forward, const void *model);

/* Takes the pool: the last allocation. It gets *pages pages or, on a GPU with a `budget_bytes` of
 * more than 0, as many of them as keep this process's use of the card within that. */
bool device_pool_new(struct device *device, uint64_t budget_bytes, uint32_t *pages);

/* ---- Swaps */

/* Names the mapping that copies read from. */
void device_set_host_cache(struct device *device, void *host, uint64_t size_bytes);

/* Copies from the host cache to the pool and waits for it. One other thread may call this while
 * steps run, for pages that they don't use. */
bool device_copy(struct device *device, const struct page_run *runs, uint32_t count);

/* Page-locks a part of the host cache now, so that its first copy need not. For the thread that
 * copies. */
void device_lock_host(struct device *device, uint64_t offset, uint64_t size_bytes);

/* ---- Steps */

/* Runs `forward`, or a recording of it, on the step. Of the outputs it reads only the rows. */
void device_forward(struct device *device, const struct step *step, forward_pass *forward,
                    const void *model);

/* Waits for the forward pass, and fills the step's results from its logits. A shard after the first
 * leaves kernel_logits out of its forward pass, and here passes a step without outputs. */
bool device_sample(struct device *device, const struct step *step);

/* After device_sample: fills in the values of the step's readings. */
bool device_take_readings(struct device *device, const struct step *step);

/* ---- Kernels */

/* RMSNorm: weight * x / sqrt(mean(x^2) + epsilon). */
struct norm {
    const float *weight;
    uint32_t module;
};

/* One projection, or several of the same input stacked by rows, whose modules are consecutive. */
struct projection {
    struct matrix weight;
    const float *bias; /* or NULL */
    uint32_t module;   /* the first */
};

/* The embedding or the head. */
struct vocab_matrix {
    struct matrix weight;
    float factor; /* of the result, adapters included */
    float cap;    /* the head's, or 0 */
};

/* residual = table[token] * factor; normed = norm(residual) */
void kernel_embed(struct device *device, const struct vocab_matrix *table, struct norm norm);

struct attention {
    uint32_t layer;
    struct attention_params params;
    struct projection qkv;
    struct norm q_norm;
    struct norm k_norm;
    const float *sinks; /* a score for each head, or NULL */
};

/* q, k, v = qkv(normed); each head of q and k is normed, if there is a weight, and turned by RoPE;
 * queries = q with any growth, and k and v go to the layer's part of the sequence's pages. Any
 * gates go to attended. */
void kernel_qkv(struct device *device, const struct attention *attention);

/* attended = softmax(queries . keys * scale) . values, over the last `window` tokens up to the
 * row's own, or all of them when the window is 0. With gates, that times their sigmoid. A sink
 * takes its part of the softmax as it is, and has no value. */
void kernel_attend(struct device *device, const struct attention *attention);

struct delta_net {
    uint32_t layer;
    struct delta_params params;
    struct projection qkv;
    struct projection z;
    struct projection ba; /* b and a, each with an output for every value head */
    const float *conv;    /* [conv_width][channel]; the last is for the row's own token */
    const float *a_log;   /* for each value head */
    const float *dt_bias;
    struct norm norm; /* of one head */
};

/* Gated DeltaNet, over each span of each sequence in turn. With a state S for each value head:
 *
 *   q, k, v = silu(conv(qkv(normed))); q and k get unit length, and q is divided by sqrt(key_dim)
 *   S = S * exp(-exp(a_log) * softplus(a + dt_bias))
 *   S = S + k (sigmoid(b) (v - S' k))'
 *   attended = norm(S' q) * silu(z) */
void kernel_delta_net(struct device *device, const struct delta_net *net);

/* After the last mixer only the outputs' rows matter, so from here on a back end may leave out
 * the others. Returns false if there are no outputs: then nothing more need be run. */
bool kernel_keep_outputs(struct device *device);

struct mlp {
    struct projection gate_up;
    struct projection down;
    enum glu glu;
    struct glu_clamp clamp;
};

/* activated = glu(gate(normed), up(normed)) */
void kernel_glu(struct device *device, const struct mlp *mlp);

enum activation {
    ACTIVATION_RESIDUAL,  /* rows x hidden */
    ACTIVATION_NORMED,    /* rows x hidden */
    ACTIVATION_QUERIES,   /* rows x heads * head_dim */
    ACTIVATION_ATTENDED,  /* rows x heads * head_dim */
    ACTIVATION_ACTIVATED, /* rows x intermediate */
    ACTIVATION_LOGITS,    /* outputs x limits.vocab */
};

/* How a block's result y joins the residual stream:
 * residual = scale * (residual + factor * output_norm(y)); normed = next_norm(residual) */
struct block_end {
    struct norm output_norm; /* left out if it has no weight */
    float factor;
    struct norm next_norm; /* the same */
    const float *scale;    /* one value, or NULL */
};

/* Ends a block with y = projection(input). The input is attended or activated. */
void kernel_residual(struct device *device, enum activation input,
                     const struct projection *projection, const struct block_end *end);

/* The experts' matrices are alike and are made in order, so they lie at one stride, and a kernel
 * can find an expert's weights and modules from its number. */
struct mixture {
    struct projection router;
    struct mlp *experts;
    struct mlp shared;             /* an expert that every row takes, if its matrices have rows */
    struct projection shared_gate; /* with one output, whose sigmoid is that expert's share */

    /* With weights, these say that the mixture is Gemma 4's, whose shared expert has no gate. */
    struct norm router_norm;
    struct norm experts_norm;
    struct norm experts_output_norm;
    struct norm shared_output_norm;
    const float *expert_scales;
};

/* Each row takes the shape.active_experts experts with the largest router(normed), the lowest on a
 * tie, in shares that are the softmax of those logits. It ends the block with
 * y = sum(share * down(glu(gate(normed), up(normed))))
 *
 * In Gemma 4's, the router reads router_norm(residual) / sqrt(hidden), the experts read
 * experts_norm(residual), each share is multiplied by its expert's scale, and
 * y = experts_output_norm(that sum) + shared_output_norm(shared(normed)) */
void kernel_mixture(struct device *device, const struct mixture *mixture,
                    const struct block_end *end);

/* The table and the projection give `width` values for each layer. */
struct layer_inputs {
    uint32_t width; /* 0 for a model without them */
    struct matrix table;
    struct projection projection;
    struct norm norm; /* of one layer's */
};

/* Right after kernel_embed, with zeros for a token that the table lacks:
 * inputs = (table[token] * sqrt(width) + norm(projection(residual) / sqrt(hidden))) / sqrt(2) */
void kernel_layer_inputs(struct device *device, const struct layer_inputs *inputs);

/* Every shard has all of it. */
struct input_block {
    uint32_t layer;
    struct projection gate;
    struct projection output;
};

/* Ends a block with y = output(gelu(gate(residual)) * the layer's inputs). */
void kernel_input_block(struct device *device, const struct input_block *block,
                        const struct block_end *end);

/* logits = head(normed) * factor, for the outputs' rows. With a cap, cap * tanh(that / cap). */
void kernel_logits(struct device *device, const struct vocab_matrix *head);

/* ---- Inspection, so that a test can give one kernel its input and see its output. */

bool device_activation_write(struct device *device, enum activation which, uint32_t rows,
                             const float *values);
bool device_activation_read(struct device *device, enum activation which, uint32_t rows,
                            float *values);
bool device_page_read(struct device *device, uint32_t page, void *bytes);

static inline uint32_t activation_width(const struct device_config *config, enum activation which)
{
    const struct model_shape *shape = &config->shape;
    switch (which) {
    case ACTIVATION_QUERIES:
    case ACTIVATION_ATTENDED:
        return shape->heads * shape->head_dim;
    case ACTIVATION_ACTIVATED:
        return shape->intermediate;
    case ACTIVATION_LOGITS:
        return config->limits.vocab;
    default:
        return shape->hidden;
    }
}

#ifdef __cplusplus
}
#endif
