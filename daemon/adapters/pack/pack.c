/* Measuring and writing take the same path, so they cannot disagree. Without a run, no value is
 * converted or computed. */
#include "adapters/pack/pack.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/pack/dora.h"
#include "adapters/pack/writer.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "model/shard.h"

#define MOST_SHARES 8

/* A factor that the same projection of the next expert may have too, and where each shard has it.
 */
struct last_factor {
    const struct tensor *tensor;
    struct tiled_matrix tiles[MAX_SHARDS];
};

struct packer {
    const struct peft_adapter *adapter;
    struct page_layout page;
    uint32_t shards;
    struct pack_writer writers[MAX_SHARDS];
    struct last_factor last[MAX_SPECS][2]; /* A and B */
    bool writes;
    unsigned threads;
    struct error *err;
};

/* The inputs or the outputs that a shard has of a module. */
struct cut {
    struct range range;
    const uint32_t *order; /* which of the module's is at each place, or NULL */
};

/* One module on one shard. */
struct slice {
    struct pack_writer *writer;
    const struct peft_module *module;
    struct cut inputs;
    struct cut outputs;
    bool takes_bias;
};

static struct slice slice_of(struct packer *packer, uint32_t shard, uint32_t index)
{
    const struct peft_module *module = peft_module(packer->adapter, index);
    struct slice slice = {&packer->writers[shard],
                          module,
                          {.range = {0, module->inputs}},
                          {.range = {0, module->outputs}},
                          true};
    if (packer->shards == 1 || index < MODULE_FIRST_LAYER)
        return slice;
    const struct checkpoint *base = peft_base(packer->adapter);
    const uint32_t *order = base ? checkpoint_channel_order(base, index) : NULL;
    struct module_part part =
        shard_module(peft_model(packer->adapter), (struct shard){shard, packer->shards}, index);
    slice.inputs = (struct cut){part.inputs, part.inputs.count < module->inputs ? order : NULL};
    slice.outputs = (struct cut){part.outputs, part.outputs.count < module->outputs ? order : NULL};
    slice.takes_bias = part.takes_bias;
    return slice;
}

/* Copies the cut's items to consecutive ones. */
static void gather(char *to, const char *from, struct cut cut, size_t item_bytes)
{
    if (!cut.order)
        memcpy(to, from + cut.range.first * item_bytes, cut.range.count * item_bytes);
    for (size_t i = 0; cut.order && i < cut.range.count; i++)
        memcpy(to + i * item_bytes, from + cut.order[cut.range.first + i] * item_bytes, item_bytes);
}

static bool check_finite(const struct tensor *tensor, struct error *err)
{
    if (!tensor || values_are_finite(tensor->data, tensor->dtype, tensor->count))
        return true;
    return fail(err, ERR_INVALID,
                "tensor %s holds NaN or infinite values: training diverged, so use an earlier "
                "checkpoint",
                tensor->name);
}

/* Tiles are checked as they are written, while they are in the cache. This finds the cause. */
static bool check_tiles(const struct pack_writer *writer, const struct tensor *source,
                        struct error *err)
{
    if (!writer->not_finite)
        return true;
    return check_finite(source, err) &&
           fail(err, ERR_UNSUPPORTED,
                "tensor %s holds values too large for %s: start lorad with --dtype %s",
                source->name, dtype_name(writer->page.dtype),
                writer->page.dtype == DTYPE_F16 ? "bf16" : "f32");
}

/* A is cut by its columns, and B, which is stored transposed, by its rows. */
static bool add_factor(const struct slice *slice, bool is_b, struct tiled_matrix *out,
                       struct error *err)
{
    const struct tensor *tensor = is_b ? slice->module->b : slice->module->a;
    struct cut cut = is_b ? slice->outputs : slice->inputs;
    struct pack_matrix matrix = {tensor->data, tensor->dtype, tensor->shape[is_b], cut.range.count,
                                 .transposed = is_b};
    size_t whole = tensor->shape[!is_b], element_bytes = dtype_bytes(tensor->dtype);
    char *part = NULL;
    if (slice->writer->run && cut.range.count < whole) {
        matrix.data = part = xcalloc((size_t)matrix.rows * matrix.columns, element_bytes);
        if (is_b)
            gather(part, tensor->data, cut, matrix.rows * element_bytes);
        for (size_t row = 0; !is_b && row < matrix.rows; row++)
            gather(part + row * matrix.columns * element_bytes, tensor_at(tensor, row * whole), cut,
                   element_bytes);
    }
    *out = pack_writer_add_matrix(slice->writer, matrix);
    free(part);
    return check_tiles(slice->writer, tensor, err);
}

/* The tensor of the first row that did not survive packing. */
static const struct tensor *find_bad_row(const struct peft_module *module,
                                         const struct pack_row *rows, uint32_t columns,
                                         enum dtype dtype)
{
    float *packed = xcalloc(columns, sizeof *packed);
    uint32_t i = 0;
    for (; i + 1 < module->row_count; i++) {
        dtype_convert(packed, dtype, rows[i].data, rows[i].dtype, columns);
        if (!values_are_finite(packed, dtype, columns))
            break;
    }
    free(packed);
    return module->rows[i].tensor;
}

static bool add_rows(const struct packer *packer, const struct slice *slice,
                     struct packed_module *out)
{
    const struct peft_module *module = slice->module;
    uint32_t count = module->row_count, hidden = peft_model(packer->adapter)->shape.hidden;
    uint32_t *tokens = xcalloc(count, sizeof *tokens);
    struct pack_row *rows = xcalloc(count, sizeof *rows);
    for (uint32_t i = 0; i < count; i++) {
        const struct peft_row *row = &module->rows[i];
        tokens[i] = row->token;
        rows[i] = (struct pack_row){tensor_at(row->tensor, (uint64_t)row->index * hidden),
                                    row->tensor->dtype};
    }
    out->row_count = count;
    out->row_tokens = pack_writer_add_vector(slice->writer, tokens, count);
    out->rows = pack_writer_add_rows(slice->writer, rows, count, hidden);
    bool ok = !slice->writer->not_finite ||
              check_tiles(slice->writer, find_bad_row(module, rows, hidden, packer->page.dtype),
                          packer->err);
    free(rows);
    free(tokens);
    return ok;
}

/* Each of the two functions below fills zeroed `values`, one for each output. */
static bool compute_gain(struct packer *packer, uint32_t index, float *values)
{
    const struct peft_module *module = peft_module(packer->adapter, index);
    if (!check_finite(module->norm, packer->err) || !check_finite(module->magnitude, packer->err))
        return false;
    if (module->norm) {
        const struct model_config *model = peft_model(packer->adapter);
        bool adds_one = model->specs[model_module(model, index).spec].adds_one;
        tensor_read(module->norm, 0, module->outputs, values);
        for (uint32_t i = 0; adds_one && i < module->outputs; i++)
            values[i] += 1;
        return true;
    }
    dora_gains(packer->adapter, index, packer->threads, values);
    return values_are_finite(values, DTYPE_F32, module->outputs) ||
           fail(
               packer->err, ERR_INVALID,
               "tensor %s scales weights whose length is zero, for which PEFT gives NaN too: train "
               "without DoRA on that module",
               module->magnitude->name);
}

static void add_multiple(float *values, float factor, const struct tensor *tensor)
{
    for (uint64_t i = 0; tensor && i < tensor->count; i++) {
        float value = 0;
        tensor_read(tensor, i, 1, &value);
        values[i] += factor * value;
    }
}

/* The kernels add the base's bias anyway, so a trained one goes in as its difference. */
static bool compute_bias(struct packer *packer, uint32_t index, float *values)
{
    const struct peft_module *module = peft_module(packer->adapter, index);
    if (!check_finite(module->bias, packer->err) || !check_finite(module->b_bias, packer->err))
        return false;
    if (module->bias) {
        add_multiple(values, 1, module->bias);
        add_multiple(values, -1, checkpoint_bias(peft_base(packer->adapter), index));
    }
    add_multiple(values, module->scale, module->b_bias);
    return values_are_finite(values, DTYPE_F32, module->outputs) ||
           fail(packer->err, ERR_INVALID, "the bias of %s overflows: use an earlier checkpoint",
                model_module(peft_model(packer->adapter), index).path);
}

/* Without values it is all zeros, so that every shard's run has the same length. */
static struct place add_vector(const struct slice *slice, const float *values)
{
    uint32_t count = slice->outputs.range.count;
    float *part = xcalloc(count, sizeof *part);
    if (values)
        gather((char *)part, (const char *)values, slice->outputs, sizeof *part);
    struct place place = pack_writer_add_vector(slice->writer, part, count);
    free(part);
    return place;
}

static uint32_t feature_of(uint32_t index, const struct peft_module *module,
                           const struct packed_module *packed)
{
    bool has_vector = packed->has_gain || packed->has_bias;
    if (!has_vector && !packed->rank && !packed->row_count)
        return 0;
    if (index == MODULE_EMBEDDING)
        return FEATURE_EMBEDDING;
    if (index == MODULE_HEAD)
        return FEATURE_HEAD;
    if (module->norm)
        return FEATURE_NORMS;
    return has_vector ? FEATURE_VECTORS : 0;
}

static bool is_same_factor(const struct tensor *a, const struct tensor *b)
{
    return a && a->dtype == b->dtype && a->count == b->count &&
           (a->data == b->data || memcmp(a->data, b->data, a->count * dtype_bytes(a->dtype)) == 0);
}

/* Experts with equal factors share the tiles, unless shards cut them, which they may do differently
 * for each expert. So do the parts of a fused layer, which follow each other and have one A. It
 * goes by the values, so that one digest always packs to one size. */
static bool add_or_share_factor(struct packer *packer, uint32_t index, bool is_b,
                                struct packed_module *each_shard)
{
    const struct model_config *model = peft_model(packer->adapter);
    const struct peft_module *module = peft_module(packer->adapter, index);
    const struct tensor *tensor = is_b ? module->b : module->a;
    uint32_t spec = model_module(model, index).spec;
    struct last_factor *last = &packer->last[spec][is_b];
    bool is_cut = packer->shards > 1 && model->specs[spec].cut == (is_b ? CUT_OUTPUTS : CUT_INPUTS);
    bool shares = model->specs[spec].per_expert && !is_cut && is_same_factor(last->tensor, tensor);
    if (!shares && !is_b && model->specs[spec].first_row &&
        is_same_factor(packer->last[spec - 1][0].tensor, tensor)) {
        *last = packer->last[spec - 1][0];
        shares = true;
    }
    last->tensor = tensor;
    for (uint32_t shard = 0; shard < packer->shards; shard++) {
        struct slice slice = slice_of(packer, shard, index);
        if (!shares && !add_factor(&slice, is_b, &last->tiles[shard], packer->err))
            return false;
        *(is_b ? &each_shard[shard].b : &each_shard[shard].a) = last->tiles[shard];
    }
    return true;
}

static bool add_matrices(struct packer *packer, uint32_t index, struct packed_module *each_shard)
{
    const struct peft_module *module = peft_module(packer->adapter, index);
    if (module->rank && (!add_or_share_factor(packer, index, false, each_shard) ||
                         !add_or_share_factor(packer, index, true, each_shard)))
        return false;
    for (uint32_t shard = 0; module->row_count && shard < packer->shards; shard++) {
        struct slice slice = slice_of(packer, shard, index);
        if (!add_rows(packer, &slice, &each_shard[shard]))
            return false;
    }
    return true;
}

/* Gains and biases are those of the whole module, so they are computed once for all shards. */
static bool add_vectors(struct packer *packer, uint32_t index, struct packed_module *each_shard)
{
    uint32_t count = peft_module(packer->adapter, index)->outputs;
    bool has_gain = each_shard->has_gain, has_bias = each_shard->has_bias;
    if (!has_gain && !has_bias)
        return true;
    float *gain = xcalloc(count, 2 * sizeof *gain), *bias = gain + count;
    bool ok = !packer->writes || ((!has_gain || compute_gain(packer, index, gain)) &&
                                  (!has_bias || compute_bias(packer, index, bias)));
    for (uint32_t shard = 0; shard < packer->shards; shard++) {
        struct slice slice = slice_of(packer, shard, index);
        if (has_gain)
            each_shard[shard].gain = add_vector(&slice, gain);
        if (has_bias)
            each_shard[shard].bias = add_vector(&slice, slice.takes_bias ? bias : NULL);
    }
    free(gain);
    return ok;
}

static bool add_module(struct packer *packer, uint32_t index, uint32_t *features)
{
    const struct peft_module *module = peft_module(packer->adapter, index);
    struct packed_module each_shard[MAX_SHARDS] = {0};
    for (uint32_t shard = 0; shard < packer->shards; shard++)
        each_shard[shard] = (struct packed_module){.rank = module->rank,
                                                   .scale = module->scale,
                                                   .has_gain = module->magnitude || module->norm,
                                                   .has_bias = module->bias || module->b_bias};
    if (!add_matrices(packer, index, each_shard) || !add_vectors(packer, index, each_shard))
        return false;
    for (uint32_t shard = 0; shard < packer->shards; shard++)
        pack_writer_set_module(&packer->writers[shard], index, &each_shard[shard]);
    *features |= feature_of(index, module, each_shard);
    return true;
}

/* From the first shard's writer. */
static void count_pages(const struct pack_writer *writer, struct pack_size *size)
{
    uint32_t each = pack_writer_pages(writer);
    size->pages = each * page_slices(writer->page);
    size->used_bytes = (uint64_t)(size->pages - each) * writer->page.bytes + writer->used_bytes;
}

/* Measures the modules up to `end`. It has to go through all of them to find where one lies. */
static struct pack_size measure_modules(struct packer *packer, uint32_t end)
{
    const struct peft_summary *summary = peft_summary(packer->adapter);
    struct pack_size size = {.largest_rank = summary->largest_rank, .vocab = summary->vocab};
    packer->shards = page_slices(packer->page);
    for (uint32_t shard = 0; shard < packer->shards; shard++)
        packer->writers[shard] =
            pack_writer_start(&peft_model(packer->adapter)->shape, packer->page, NULL);
    for (uint32_t index = 0; index < end; index++)
        add_module(packer, index, &size.features);
    count_pages(packer->writers, &size);
    return size;
}

struct pack_size pack_measure(const struct peft_adapter *adapter, struct page_layout page)
{
    struct error never;
    return measure_modules(&(struct packer){adapter, page, .err = &never},
                           module_count(&peft_model(adapter)->shape));
}

/* A run that is written in shares, each of some consecutive modules and by a thread of its own. */
struct writing {
    struct packer blank;
    char *run;
    uint64_t shard_bytes;
    uint32_t shares;
    struct error failures[MOST_SHARES];
};

static void write_share(void *context, size_t share)
{
    struct writing *writing = context;
    struct packer packer = writing->blank;
    uint32_t modules = module_count(&peft_model(packer.adapter)->shape), features = 0;
    uint32_t first = modules * share / writing->shares,
             end = modules * (share + 1) / writing->shares;
    packer.err = &writing->failures[share];
    measure_modules(&packer, first);
    packer.writes = true;
    for (uint32_t shard = 0; shard < packer.shards; shard++)
        packer.writers[shard].run = writing->run + shard * writing->shard_bytes;
    for (uint32_t index = first; index < end; index++)
        if (!add_module(&packer, index, &features))
            return;
    for (uint32_t shard = 0; end == modules && shard + 1 < packer.shards; shard++)
        pack_writer_fill_page(&packer.writers[shard]);
}

bool pack_write(const struct peft_adapter *adapter, struct page_layout page, unsigned threads,
                void *run, struct error *err)
{
    struct pack_size size = pack_measure(adapter, page);
    /* DoRA's gains are most of the work, and each takes all the threads. */
    uint32_t shares = size.features & FEATURE_VECTORS ? 1 : MIN(threads, MOST_SHARES);
    struct writing writing = {
        .blank = {adapter, page, .threads = threads},
        .run = run,
        .shard_bytes = (uint64_t)(size.pages / page_slices(page)) * page.bytes,
        .shares = shares,
    };
    for (uint32_t shard = 0; shard < page_slices(page); shard++)
        pack_writer_start(&peft_model(adapter)->shape, page,
                          writing.run + shard * writing.shard_bytes);
    jobs_for_each(shares, shares, write_share, &writing);
    for (uint32_t share = 0; share < shares; share++)
        if (writing.failures[share].code != ERR_NONE) {
            *err = writing.failures[share];
            return false;
        }
    return true;
}

struct pack_size pack_measure_plain(const struct model_config *model, struct page_layout page,
                                    uint32_t rank)
{
    struct pack_writer writer = pack_writer_start(&model->shape, page, NULL);
    for (uint32_t index = MODULE_FIRST_LAYER; index < module_count(&model->shape); index++) {
        if (model_module(model, index).kind != MODULE_LINEAR)
            continue;
        struct module_part part = shard_module(model, (struct shard){0, page_slices(page)}, index);
        pack_writer_add_matrix(&writer,
                               (struct pack_matrix){.rows = rank, .columns = part.inputs.count});
        pack_writer_add_matrix(&writer,
                               (struct pack_matrix){.rows = rank, .columns = part.outputs.count});
    }
    struct pack_size size = {.largest_rank = rank, .vocab = model->shape.vocab};
    count_pages(&writer, &size);
    return size;
}
