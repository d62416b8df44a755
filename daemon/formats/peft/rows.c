/* rows.c - an adapter's vocabulary, and the rows of its embedding and head that are its own.
 *
 * PEFT saves whole matrices, often without a change. A token's row comes from the first that has
 * it: the trained tokens, a saved matrix, the base.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "formats/peft/adapter.h"
#include "model/config/config.h"

static const uint32_t vocab_modules[] = {MODULE_EMBEDDING, MODULE_HEAD};

static uint32_t token_at(const json_t *tokens, size_t index)
{
    return (uint32_t)json_number_value(json_array_get(tokens, index));
}

/* No key announces a resized vocabulary, so it is read from a shape. 0 when no tensor shows it. */
static uint64_t vocab_from_shapes(const struct peft_adapter *adapter, const char **witness)
{
    static const struct {
        uint32_t module;
        enum peft_part part;
        uint32_t axis;
    } places[] = {
        {MODULE_EMBEDDING, PART_WEIGHT, 0},
        {MODULE_HEAD, PART_WEIGHT, 0},
        {MODULE_EMBEDDING, PART_A, 1},
        {MODULE_HEAD, PART_B, 0},
    };
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const struct tensor *tensor = adapter->parts[places[i].module].of[places[i].part];
        if (tensor && tensor->dimensions == 2) {
            *witness = tensor->name;
            return tensor->shape[places[i].axis];
        }
    }
    return 0;
}

static uint32_t trained_tokens_end(const struct peft_adapter *adapter)
{
    uint32_t end = 0;
    for (size_t m = 0; m < COUNT_OF(vocab_modules); m++) {
        const json_t *tokens = adapter->selections[vocab_modules[m]].trained_tokens;
        for (size_t i = 0; i < json_array_size(tokens); i++)
            end = MAX(end, token_at(tokens, i) + 1);
    }
    return end;
}

bool peft_find_vocab(struct peft_adapter *adapter, uint32_t max_added_tokens, struct error *err)
{
    const char *witness = "trainable_token_indices";
    uint32_t base_vocab = adapter->model->shape.vocab, tokens_end = trained_tokens_end(adapter);
    uint64_t vocab = vocab_from_shapes(adapter, &witness);
    if (vocab == 0)
        vocab = MAX(base_vocab, tokens_end);
    if (tokens_end > vocab)
        return fail(err, ERR_INVALID,
                    "trainable_token_indices holds token %u, but %s has only %" PRIu64 " tokens",
                    tokens_end - 1, witness, vocab);
    if (vocab > MAX_VOCAB || vocab > (uint64_t)base_vocab + max_added_tokens)
        return fail(err, ERR_TOO_LARGE,
                    "%s adds %" PRIu64 " tokens to the base's %u, and there is room for %u: start "
                    "lorad with --max-added-tokens %" PRIu64 ", or check that this is its base",
                    witness, vocab - base_vocab, base_vocab, max_added_tokens, vocab - base_vocab);
    adapter->summary.vocab = (uint32_t)vocab;
    return true;
}

/* The matrix that PEFT loads into the base's own parameter, which a tied pair shares. */
static const struct tensor *shared_matrix(const struct peft_adapter *adapter, uint32_t module)
{
    bool saved = adapter->selections[module].saved;
    return adapter->parts[module].of[saved ? PART_ORIGINAL_WEIGHT : PART_WEIGHT];
}

static const struct tensor *saved_matrix(const struct peft_adapter *adapter, uint32_t module)
{
    const struct tensor *own = adapter->parts[module].of[PART_WEIGHT];
    if (own || !adapter->model->tied_head)
        return own;
    return shared_matrix(adapter, module == MODULE_HEAD ? MODULE_EMBEDDING : MODULE_HEAD);
}

/* A tied head follows the embedding's trained tokens, unless it has a list or a copy of its own. */
static bool head_follows_tokens(const struct peft_adapter *adapter)
{
    const struct peft_selection *head = &adapter->selections[MODULE_HEAD];
    const json_t *tokens = adapter->selections[MODULE_EMBEDDING].trained_tokens;
    return adapter->model->tied_head && tokens && !head->saved &&
           (!head->trained_tokens || json_equal(head->trained_tokens, tokens));
}

static bool place_trained_tokens(const struct peft_adapter *adapter, uint32_t module,
                                 struct peft_row *rows, struct error *err)
{
    if (module == MODULE_HEAD && head_follows_tokens(adapter))
        module = MODULE_EMBEDDING;
    const struct peft_selection *selection = &adapter->selections[module];
    const struct tensor *trained = adapter->parts[module].of[PART_TOKEN_ROWS];
    size_t count = json_array_size(selection->trained_tokens);
    if (!trained && count == 0)
        return true;
    if (!trained)
        return fail(err, ERR_INVALID,
                    "tensor %s.%s is missing, though trainable_token_indices calls for it",
                    selection->info.path, peft_part_name(PART_TOKEN_ROWS, selection->info.kind));
    if (!tensor_expect(trained, count, adapter->model->shape.hidden, err))
        return fail_context(err, "trainable_token_indices lists %zu tokens", count);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t token = token_at(selection->trained_tokens, i);
        rows[token] = (struct peft_row){token, trained, i};
    }
    return true;
}

/* A bf16 base that was trained in f16 comes back with its tiniest values rounded, by 2^-25 at most.
 * That is no change, so such a base is compared in the saved type. */
static bool row_is_unchanged(const struct peft_row *row, const struct tensor *base, void *scratch)
{
    size_t width = base->shape[1];
    enum dtype common = base->dtype == DTYPE_BF16 || base->dtype == row->tensor->dtype
                            ? row->tensor->dtype
                            : DTYPE_F32;
    void *ours = scratch, *theirs = (float *)scratch + width;
    dtype_convert(ours, common, tensor_at(row->tensor, row->index * width), row->tensor->dtype,
                  width);
    dtype_convert(theirs, common, tensor_at(base, row->token * width), base->dtype, width);
    return memcmp(ours, theirs, width * dtype_bytes(common)) == 0;
}

static void keep_changed_rows(struct peft_adapter *adapter, uint32_t module)
{
    struct peft_module *bound = &adapter->modules[module];
    const struct tensor *base = adapter->base ? checkpoint_weight(adapter->base, module) : NULL;
    float *scratch = xcalloc(adapter->model->shape.hidden, 2 * sizeof *scratch);
    for (uint32_t token = 0; token < adapter->summary.vocab; token++) {
        const struct peft_row *row = &bound->rows[token];
        if (row->tensor &&
            !(base && token < base->shape[0] && row_is_unchanged(row, base, scratch)))
            bound->rows[bound->row_count++] = *row;
    }
    free(scratch);
}

static bool bind_rows(struct peft_adapter *adapter, uint32_t module, struct error *err)
{
    uint32_t vocab = adapter->summary.vocab;
    const struct tensor *matrix = saved_matrix(adapter, module);
    struct peft_row *rows = adapter->modules[module].rows = xcalloc(vocab, sizeof *rows);
    for (uint32_t token = 0; matrix && token < vocab; token++)
        rows[token] = (struct peft_row){token, matrix, token};
    if (!place_trained_tokens(adapter, module, rows, err))
        return false;
    for (uint32_t token = adapter->model->shape.vocab; token < vocab; token++)
        if (!rows[token].tensor)
            return fail(err, ERR_INVALID,
                        "the adapter adds token %u but holds no row of %s for it: list %s in "
                        "modules_to_save, or save it with save_embedding_layers=True",
                        token, adapter->selections[module].info.path,
                        module == MODULE_HEAD ? "lm_head" : "embed_tokens");
    keep_changed_rows(adapter, module);
    return true;
}

/* PEFT would load both into one parameter, and the later would win; that is never how it trained.
 */
static bool check_still_tied(const struct peft_adapter *adapter, enum peft_part part,
                             struct error *err)
{
    const struct tensor *table = adapter->parts[MODULE_EMBEDDING].of[part];
    const struct tensor *head = adapter->parts[MODULE_HEAD].of[part];
    if (!table || !head ||
        (!head->foreign_dtype && head->count == table->count &&
         tensors_agree(table, head, 0, table->count)))
        return true;
    return fail(
        err, ERR_INVALID,
        "tensors %s and %s differ, but the base ties them: if they were trained apart, list "
        "both in modules_to_save and turn ensure_weight_tying off",
        table->name, head->name);
}

bool peft_bind_rows(struct peft_adapter *adapter, struct error *err)
{
    if (adapter->summary.head) {
        peft_bind_score(adapter);
        return bind_rows(adapter, MODULE_EMBEDDING, err);
    }
    if (!bind_rows(adapter, MODULE_EMBEDDING, err) || !bind_rows(adapter, MODULE_HEAD, err))
        return false;
    bool copied =
        adapter->selections[MODULE_EMBEDDING].saved || adapter->selections[MODULE_HEAD].saved;
    bool one_matrix = adapter->model->tied_head && (!copied || adapter->config.keep_tied);
    return (!one_matrix || check_still_tied(adapter, PART_WEIGHT, err)) &&
           (!head_follows_tokens(adapter) || check_still_tied(adapter, PART_TOKEN_ROWS, err));
}
