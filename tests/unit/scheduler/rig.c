#include "tests/unit/unit.h"

#include "tests/unit/scheduler/rig.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "kernels/random.h"
#include "protocol/step_memory.h"

#define GARBAGE 0xdeadU
#define MOST_STEPS 20000

/* ---- The fake model */

static uint64_t adapter_tag(const struct rig_version *version, uint32_t page)
{
    return random_bits(version->facts.digest.bytes[0], page);
}

/* Terms add up, so a version named twice is the same model as one with the sum of the weights. */
static uint64_t term_model(uint64_t sum_of_tags, float weight)
{
    return sum_of_tags * (uint64_t)weight;
}

static uint64_t kv_tag(uint64_t state, uint64_t model, uint32_t token)
{
    return random_bits(state ^ model, token);
}

static uint64_t next_state(uint64_t state, uint64_t model, uint32_t token)
{
    return random_bits(state, kv_tag(state, model, token));
}

static uint32_t chosen_token(uint64_t state, uint64_t seed, uint32_t position)
{
    uint64_t bits = random_bits(state ^ seed, position);
    return seed & RIG_CYCLING && bits >> 61 ? position % 5 : bits % RIG_VOCAB;
}

/* Tags add up in any order, and an adjustment that neither bans nor penalizes has none. */
static uint64_t penalty_tag(uint32_t token, bool banned, float repetition, float penalty)
{
    int64_t effect = banned + 2 * (repetition != 1) + 4 * (int64_t)(penalty * 64);
    return random_bits(1, token) * (uint64_t)effect;
}

static float logprob_in(uint64_t state)
{
    return -(float)(state >> 44);
}

/* ---- The fake worker. A version's rank is its page count, which tells how many pages to read. */

static uint64_t model_of_row(const struct rig *rig, uint32_t row)
{
    const struct step *step = &rig->step;
    uint64_t model = 0;
    for (uint32_t s = 0; s < step->counts->segments; s++) {
        const struct step_segment *segment = &step->segments[s];
        if (row < segment->first_row || row >= segment->first_row + segment->rows)
            continue;
        for (uint32_t t = 0; t < segment->terms; t++) {
            const struct step_term *term = &step->terms[segment->first_term + t];
            uint64_t tags = 0;
            for (uint32_t page = 0; page < term->rank; page++)
                tags += rig->memory[step->page_ids[term->first_page_id + page]][0] * (page + 1);
            model += term_model(tags, term->weight);
        }
    }
    return model;
}

/* Each group holds enough to tell the model's state after a position, and all must tell the same.
 * A slot of a KV block has its token's tag in the first page, and the state after it in the rest.
 * A recurrent state is in every page of its block. */
struct kv_view {
    const uint32_t *pages;
    uint32_t first_block;
    uint32_t block_pages;
};

static uint64_t *kv_slot(struct rig *rig, struct kv_view view, uint32_t position, uint32_t page)
{
    uint32_t block = position / RIG_PAGE_TOKENS - view.first_block;
    return &rig->memory[view.pages[block * view.block_pages + page]][position % RIG_PAGE_TOKENS];
}

static uint64_t read_kv(struct rig *rig, struct kv_view view, uint32_t first, uint32_t end)
{
    uint64_t state = 0;
    for (uint32_t position = first; position < end; position++) {
        bool follows = position > first || first == 0;
        state = follows ? random_bits(state, *kv_slot(rig, view, position, 0))
                        : *kv_slot(rig, view, position, 1) - 1;
        for (uint32_t page = 1; page < view.block_pages; page++)
            assert_true(*kv_slot(rig, view, position, page) == state + page);
    }
    return state;
}

static void run_kv(struct rig *rig, const struct step_sequence *sequence, enum cache_group group,
                   const uint32_t *pages, uint64_t *states)
{
    const struct cache_shape *shape = &rig->scheduler.config.cache;
    uint32_t position = sequence->position;
    struct kv_view view = {pages, cache_first_block(shape, group, position),
                           shape->block_pages[group]};
    bool slides = group == CACHE_WINDOW && position >= shape->window;
    uint64_t state = read_kv(rig, view, slides ? position + 1 - shape->window : 0, position);
    for (uint32_t i = 0, row = sequence->first_row; i < sequence->rows; i++, row++) {
        uint64_t tag = kv_tag(state, model_of_row(rig, row), rig->step.tokens[row]);
        state = random_bits(state, tag);
        for (uint32_t page = 0; page < view.block_pages; page++)
            *kv_slot(rig, view, position + i, page) = page ? state + page : tag;
        assert_true(!states[row] || states[row] == state);
        states[row] = state;
    }
}

static void run_spans(struct rig *rig, const struct step_sequence *sequence,
                      const struct step_spans *spans, uint64_t *states)
{
    const struct prefix_cache *cache = &rig->scheduler.cache;
    const uint32_t *page_ids = rig->step.page_ids;
    uint32_t row = sequence->first_row, pages = cache->shape.block_pages[CACHE_STATE];
    assert_int_equal(spans->items[0].from == NO_STATE, sequence->position == 0);
    for (const struct step_span *span = spans->items; span < spans->items + spans->count; span++) {
        assert_true(span->first_row == row && span->rows > 0);
        assert_false(cache->pages[page_ids[span->to]].published);
        uint64_t state = span->from == NO_STATE ? 0 : rig->memory[page_ids[span->from]][0];
        for (uint32_t page = 1; span->from != NO_STATE && page < pages; page++)
            assert_true(rig->memory[page_ids[span->from + page]][0] == state + page);
        for (; row < span->first_row + span->rows; row++) {
            state = next_state(state, model_of_row(rig, row), rig->step.tokens[row]);
            assert_true(!states[row] || states[row] == state);
            states[row] = state;
        }
        for (uint32_t page = 0; page < pages; page++)
            rig->memory[page_ids[span->to + page]][0] = state + page;
    }
    assert_int_equal(row, sequence->first_row + sequence->rows);
}

static void run_sequence(struct rig *rig, uint32_t index, uint64_t *states)
{
    const struct cache_shape *shape = &rig->scheduler.config.cache;
    const struct step_sequence *sequence = &rig->step.sequences[index];
    const uint32_t *pages = rig->step.page_ids + sequence->first_page_id;
    for (int group = 0; group < KV_GROUPS; group++) {
        if (shape->block_pages[group])
            run_kv(rig, sequence, group, pages, states);
        pages += cache_step_pages(shape, group, sequence->position, sequence->rows);
    }
    if (shape->block_pages[CACHE_STATE])
        run_spans(rig, sequence, &rig->step.spans[index], states);
    rig->rows_run += sequence->rows;
}

static uint64_t penalties_in_step(const struct step *step, const struct step_output *output)
{
    assert_true(output->first_adjustment + output->adjustments <= step->counts->adjustments);
    bool named[RIG_VOCAB] = {0};
    uint64_t tags = 0;
    for (uint32_t i = 0; i < output->adjustments; i++) {
        const struct step_adjustment *entry = &step->adjustments[output->first_adjustment + i];
        assert_false(named[entry->token]);
        named[entry->token] = true;
        tags += penalty_tag(entry->token, isinf(entry->bias), entry->repetition, entry->penalty);
    }
    return tags;
}

static void run_step(struct rig *rig)
{
    const struct step *step = &rig->step;
    uint64_t *states = xcalloc(step->counts->rows, sizeof *states);
    for (uint32_t i = 0; i < step->counts->sequences; i++)
        run_sequence(rig, i, states);
    for (uint32_t i = 0; i < step->counts->outputs; i++) {
        const struct step_output *output = &step->outputs[i];
        assert_true(i == 0 || output->row > output[-1].row);
        uint64_t state = states[output->row];
        uint32_t token = output->target;
        if (token == NO_TOKEN && (!rig->nan_seed || output->seed != rig->nan_seed))
            token = chosen_token(state, output->seed, output->position);
        float logprob = logprob_in(state ^ penalties_in_step(step, output));
        step->results[i].chosen = (struct token_logprob){token, logprob};
    }
    free(states);
}

static void check_limits(const struct step *step, const struct step_limits *limits)
{
    const struct step_counts *counts = step->counts;
    assert_in_range(counts->rows, 1, limits->rows);
    assert_in_range(counts->sequences, 1, limits->sequences);
    assert_true(counts->terms <= limits->terms);
    assert_true(counts->outputs <= limits->outputs);
    assert_true(counts->page_ids <= limits->page_ids);
    assert_true(counts->adjustments <= limits->adjustments);
    uint32_t bands = 0;
    for (uint32_t s = 0; s < counts->segments; s++)
        for (uint32_t t = 0; t < step->segments[s].terms; t++)
            bands += band_count(step->segments[s].rows) *
                     band_count(step->terms[step->segments[s].first_term + t].rank);
    assert_true(bands <= limits->bands);
}

/* ---- Hooks. The scheduler's opaque versions are the rig's. */

static struct rig_version *own_version(struct content *content)
{
    return (struct rig_version *)content;
}

static unsigned role_of(const struct content *content)
{
    return !((const struct rig_version *)content)->has_no_role;
}

static void on_retain(struct content *content)
{
    own_version(content)->holds++;
}

static void on_release(struct content *content)
{
    assert_true(own_version(content)->holds-- > 0);
}

static void on_load(void *context, struct resident *resident)
{
    struct rig *rig = context;
    struct rig_version *version = own_version(resident->facts.content);
    assert_null(version->loading);
    version->loading = resident;
    version->loads++;
    for (uint32_t page = 0; page < resident->facts.pages; page++)
        for (uint32_t slot = 0; slot < RIG_PAGE_TOKENS; slot++)
            rig->memory[resident->pages[page]][slot] = GARBAGE;
}

static bool on_prefetch(void *context, const struct resident *resident)
{
    (void)context;
    assert_null(resident->pages);
    own_version(resident->facts.content)->prefetches++;
    return true;
}

static void on_evicted(void *context, const struct resident *resident, enum eviction_reason reason)
{
    struct rig *rig = context;
    assert_true(!resident->pinned || reason == EVICTED_WITH_WORKER);
    for (uint32_t page = 0; page < resident->facts.pages; page++)
        rig->memory[resident->pages[page]][0] = GARBAGE;
}

static uint64_t state_after_prompt(const struct rig_call *call, uint32_t tokens)
{
    uint64_t state = 0;
    for (uint32_t i = 0; i < tokens; i++)
        state = next_state(state, call->model, call->prompt[i]);
    return state;
}

static uint64_t penalties_due(const struct rig_call *call, const struct request *request)
{
    const struct sampling *sampling = &request->sampling;
    bool in_prompt[RIG_VOCAB] = {0}, banned[RIG_VOCAB] = {0};
    for (uint32_t i = 0; i < call->prompt_count; i++)
        in_prompt[call->prompt[i]] = true;
    for (uint32_t i = 0; i < request->stop_count; i++)
        if (request->stop_tokens[i] < RIG_VOCAB)
            banned[request->stop_tokens[i]] = call->generated < request->min_tokens;
    uint64_t tags = 0;
    for (uint32_t token = 0; token < RIG_VOCAB; token++) {
        float times = call->times_output[token];
        float repetition = in_prompt[token] || times > 0 ? sampling->repetition_penalty : 1;
        float penalty = sampling->presence_penalty + sampling->frequency_penalty * times;
        tags += penalty_tag(token, banned[token], repetition, times > 0 ? penalty : 0);
    }
    return tags;
}

static void on_report(void *context, const struct sequence *sequence,
                      const struct request_event *event)
{
    (void)context;
    struct rig_call *call = sequence->context;
    const struct request_token *token = &event->token;
    assert_false(call->ended);
    if (event->kind == REQUEST_PROMPT_LOGPROB) {
        assert_int_equal(token->index, ++call->scored);
        assert_int_equal(token->chosen.token, call->prompt[token->index]);
        assert_true(token->chosen.logprob == logprob_in(state_after_prompt(call, token->index)));
    } else if (event->kind == REQUEST_TOKEN) {
        uint64_t penalties = penalties_due(call, &sequence->request);
        assert_int_equal(token->index, call->generated++);
        assert_true(token->chosen.logprob == logprob_in(call->state ^ penalties));
        assert_int_equal(token->chosen.token,
                         chosen_token(call->state, call->seed, call->prompt_count + token->index));
        call->state = next_state(call->state, call->model, token->chosen.token);
        call->times_output[token->chosen.token]++;
    } else {
        call->ended = true;
        call->end = *event->end;
        assert_int_equal(call->end.generated_tokens, call->generated);
        assert_true(call->end.cached_tokens < call->prompt_count);
        assert_true(call->end.queue_us >= 0 && call->end.load_us >= 0);
        if (call->end.reason == END_LENGTH) {
            assert_int_equal(call->generated, sequence->request.max_tokens);
            assert_int_equal(call->scored,
                             sequence->request.prompt_logprobs ? call->prompt_count - 1 : 0);
        }
    }
}

static void on_order_done(void *context, const struct order *order, const struct error *err)
{
    (void)context;
    struct rig_outcome *outcome = order->context;
    if (!outcome)
        return;
    assert_false(outcome->known);
    *outcome = (struct rig_outcome){.known = true, .err = err ? *err : (struct error){0}};
}

/* ---- The rig */

struct scheduler_config rig_config(void)
{
    return (struct scheduler_config){
        .limits = {.rows = 32,
                   .sequences = 8,
                   .terms = 32,
                   .outputs = 16,
                   .page_ids = 512,
                   .adjustments = 512,
                   .bands = 64,
                   .context = RIG_CONTEXT,
                   .vocab = RIG_VOCAB},
        .page = {.tokens = RIG_PAGE_TOKENS, .bytes = 1024},
        .cache = {.block_tokens = RIG_PAGE_TOKENS, .block_pages = {[CACHE_FULL] = 1}},
        .adapter_fraction = 0.5,
        .max_waiting = 4096,
        .draft_rows = 16,
    };
}

struct rig *rig_new(struct scheduler_config config, uint32_t pool_pages)
{
    struct rig *rig = xcalloc(1, sizeof *rig);
    rig->now_us = RIG_STEP_US;
    rig->memory = xcalloc(pool_pages, sizeof *rig->memory);
    rig->step_memory = xcalloc(1, step_memory_bytes(&config.limits));
    rig->step = step_in_memory(rig->step_memory, &config.limits);
    for (int i = 0; i < RIG_VERSIONS; i++) {
        struct rig_version *version = &rig->versions[i];
        snprintf(version->name, sizeof version->name, "v%d", i);
        version->facts = (struct content_facts){
            .content = (struct content *)version,
            .name = version->name,
            .digest = {{i + 1}},
            .pages = 4,
            .rank = 4,
            .vocab = RIG_VOCAB,
        };
    }
    struct scheduler_hooks hooks = {
        {rig, on_retain, on_release, on_load, on_prefetch, on_evicted, role_of},
        on_report,
        on_order_done};
    scheduler_init(&rig->scheduler, &config, hooks);
    scheduler_open(&rig->scheduler, pool_pages, config.limits.context);
    return rig;
}

void rig_free(struct rig *rig)
{
    rig_check_books(rig);
    scheduler_destroy(&rig->scheduler, &(struct error){.code = ERR_UNAVAILABLE}, rig->now_us);
    for (int i = 0; i < RIG_VERSIONS; i++)
        assert_int_equal(rig->versions[i].holds, 0);
    free(rig->memory);
    free(rig->step_memory);
    free(rig);
}

void rig_add_term(struct rig *rig, struct request *request, int version, float weight)
{
    request->terms[request->term_count++] =
        (struct request_term){rig->versions[version].facts.content, weight};
}

struct request rig_request(struct rig *rig, struct rig_call *call, int version, uint64_t text,
                           uint32_t prompt_count, uint32_t max_tokens)
{
    *call = (struct rig_call){.ticket = ++rig->last_ticket, .prompt_count = prompt_count};
    for (uint32_t i = 0; i < prompt_count; i++)
        call->prompt[i] = random_bits(text, i) % RIG_VOCAB;
    struct request request = {
        .vocab = RIG_VOCAB,
        .prompt = call->prompt,
        .prompt_count = prompt_count,
        .max_tokens = max_tokens,
        .sampling = SAMPLING_GREEDY,
    };
    request.sampling.seed = call->ticket;
    if (version != RIG_BASE)
        rig_add_term(rig, &request, version, 1);
    return request;
}

static void accept_anything(struct constraint *constraint, uint32_t token)
{
    (void)constraint;
    (void)token;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the hook's type says so. */
static bool narrow_nothing(struct constraint *constraint, uint32_t *mask, uint32_t words)
{
    (void)mask;
    (void)words;
    struct rig_call *call = (struct rig_call *)constraint;
    bool late = random_bits(call->ticket, call->masks_asked++) % 3 == 0;
    call->late_masks += late;
    return !late;
}

void rig_constrain(struct request *request, struct rig_call *call)
{
    call->constraint = (struct constraint){accept_anything, narrow_nothing, .may_be_late = true};
    request->constraint = &call->constraint;
}

bool rig_submit(struct rig *rig, struct rig_call *call, struct request request)
{
    struct mix_term terms[MAX_REQUEST_TERMS] = {0};
    for (uint32_t i = 0; i < request.term_count; i++) {
        const struct rig_version *version = own_version(request.terms[i].content);
        terms[i] = (struct mix_term){version->facts, request.terms[i].weight};
        uint64_t tags = 0;
        for (uint32_t page = 0; page < version->facts.pages; page++)
            tags += adapter_tag(version, page) * (page + 1);
        call->model += term_model(tags, terms[i].weight);
    }
    call->seed = request.sampling.seed;
    call->state = state_after_prompt(call, call->prompt_count);

    struct digest key = mix_key(terms, request.term_count);
    struct sequence *sequence = sequence_new(&request, &key, &rig->scheduler.config.limits,
                                             &rig->scheduler.config.cache, &call->refusal);
    if (!sequence)
        return false;
    sequence->ticket = call->ticket;
    sequence->context = call;
    sequence_allow_drafts(sequence, rig->draft_tokens);
    return scheduler_add(&rig->scheduler, sequence, terms, rig->now_us, &call->refusal);
}

void rig_send(struct rig *rig, struct rig_call *call, int version, uint32_t prompt_count,
              uint32_t max_tokens)
{
    uint64_t text = 1000 + rig->last_ticket;
    if (!rig_submit(rig, call, rig_request(rig, call, version, text, prompt_count, max_tokens)))
        fail_msg("%s", call->refusal.message);
}

void rig_cancel(struct rig *rig, const struct rig_call *call)
{
    struct sequence *sequence = scheduler_find(&rig->scheduler, call->ticket);
    assert_non_null(sequence);
    scheduler_cancel(&rig->scheduler, sequence, "cancelled", rig->now_us);
}

void rig_order(struct rig *rig, struct order order, int version, struct rig_outcome *outcome)
{
    *outcome = (struct rig_outcome){0};
    order.context = outcome;
    orders_add(&rig->scheduler, &order,
               order.kind == ENGINE_SET_FRACTION ? NULL : &rig->versions[version].facts);
}

bool rig_begin_step(struct rig *rig)
{
    struct scheduler *scheduler = &rig->scheduler;
    if (!scheduler_next_step(scheduler, rig->now_us))
        return false;
    batch_write_forward(&scheduler->batch, &rig->step);
    batch_write_sampling(&scheduler->batch, &rig->step);
    check_limits(&rig->step, &scheduler->config.limits);
    scheduler_work_ahead(scheduler);
    return true;
}

void rig_end_step(struct rig *rig)
{
    run_step(rig);
    scheduler_finish(&rig->scheduler, rig->step.results, rig->now_us);
}

void rig_end_load(struct rig *rig, int index, bool succeeds)
{
    struct rig_version *version = &rig->versions[index];
    struct resident *resident = version->loading;
    assert_non_null(resident);
    version->loading = NULL;
    if (!succeeds) {
        scheduler_load_failed(&rig->scheduler, resident, &(struct error){.code = ERR_CORRUPT},
                              rig->now_us);
        return;
    }
    for (uint32_t page = 0; page < version->facts.pages; page++)
        rig->memory[resident->pages[page]][0] = adapter_tag(version, page);
    residency_loaded(&rig->scheduler.residency, resident, rig->now_us);
}

void rig_kill_worker(struct rig *rig)
{
    scheduler_lose_worker(&rig->scheduler, rig->now_us);
    memset(rig->memory, 0, rig->scheduler.pool.pages * sizeof *rig->memory);
}

void rig_step(struct rig *rig)
{
    bool begun = rig_begin_step(rig);
    rig->now_us += RIG_STEP_US;
    if (begun)
        rig_end_step(rig);
    for (int i = 0; i < RIG_VERSIONS; i++)
        if (rig->versions[i].loading && !rig->versions[i].stalled)
            rig_end_load(rig, i, true);
    rig_check_books(rig);
}

void rig_run_until(struct rig *rig, const bool *flag)
{
    for (int steps = 0; !*flag; steps++) {
        assert_true(steps < MOST_STEPS);
        rig_step(rig);
    }
}

enum error_code rig_command(struct rig *rig, enum engine_command_kind kind, int version)
{
    struct rig_outcome outcome;
    rig_order(rig, (struct order){.kind = kind}, version, &outcome);
    rig_run_until(rig, &outcome.known);
    return outcome.err.code;
}

bool rig_is_resident(const struct rig *rig, int version)
{
    const struct resident *resident =
        residency_find(&rig->scheduler.residency, &rig->versions[version].facts.digest);
    return resident && resident->state == RESIDENT_READY;
}

enum wait_cause rig_cause(const struct rig *rig, const struct rig_call *call)
{
    const struct sequence *sequence = scheduler_find(&rig->scheduler, call->ticket);
    assert_non_null(sequence);
    return scheduler_wait_cause(&rig->scheduler, sequence);
}

/* ---- The books, counted afresh from who holds what */

static void check_residents(const struct scheduler *scheduler, uint32_t *holders)
{
    const struct residency *residency = &scheduler->residency;
    uint32_t placed = 0, idle = 0, pinned = 0;
    size_t cursor = 0;
    for (const struct resident *resident;
         (resident = table_next(&residency->residents, &cursor));) {
        uint32_t pages = resident->facts.pages, leases = 0;
        const struct sequence *sequence;
        TAILQ_FOREACH (sequence, &scheduler->running, link)
            leases += mix_names(sequence->mix, resident);
        assert_int_equal(resident->leases, leases);
        assert_true(!leases || resident->state == RESIDENT_READY);
        assert_true(resident->mixes || resident->pinned || resident->pages);
        idle += resident->state == RESIDENT_READY && !leases && !resident->pinned ? pages : 0;
        pinned += resident->pinned ? pages : 0;
        for (uint32_t i = 0; resident->pages && i < pages; i++, placed++) {
            assert_int_equal(scheduler->pool.uses[resident->pages[i]], PAGE_ADAPTER);
            assert_int_equal(holders[resident->pages[i]]++, 0);
        }
    }
    assert_int_equal(scheduler->pool.counts[PAGE_ADAPTER], placed);
    assert_int_equal(residency->idle_pages, idle);
    assert_int_equal(residency->pinned_pages, pinned);
    assert_true(pinned <= residency->ceiling_pages);
}

static void check_tenants(const struct scheduler *scheduler)
{
    const struct tenant *tenant;
    TAILQ_FOREACH (tenant, &scheduler->queue.tenant_list, link) {
        uint32_t running = 0, waiting = 0;
        const struct sequence *sequence;
        TAILQ_FOREACH (sequence, &scheduler->running, link) {
            uint32_t limit = sequence->request.seat_limit;
            running += sequence->tenant == tenant;
            assert_true(sequence->tenant != tenant || !limit || running <= limit);
        }
        TAILQ_FOREACH (sequence, &tenant->line, tenant_link)
            waiting++;
        assert_int_equal(tenant_running(tenant), running);
        assert_int_equal(tenant->waiting, waiting);
    }
}

static void count_holder(const struct scheduler *scheduler, uint32_t block, enum cache_group group,
                         uint32_t *holders)
{
    const struct cache_page *pages = scheduler->cache.pages;
    for (uint32_t page = block; page != NO_PAGE; page = pages[page].next_page) {
        assert_true(scheduler->pool.uses[page] == PAGE_KV && pages[page].group == group);
        holders[page]++;
    }
}

/* It holds nothing beyond its tokens, and of a window little more than that and a step. */
static void check_holding(const struct scheduler *scheduler, const struct sequence *sequence,
                          uint32_t *holders)
{
    const struct holding *holding = &sequence->holding;
    uint32_t tokens = MAX(sequence->token_count, sequence->computed + sequence->rows);
    for (int group = 0; group < KV_GROUPS; group++) {
        const struct kv_list *list = &holding->kv[group];
        assert_true(list->end <= divide_up(tokens, RIG_PAGE_TOKENS));
        for (uint32_t i = list->first; i < list->end; i++)
            count_holder(scheduler, list->blocks[i], group, holders);
    }
    const struct kv_list *window = &holding->kv[CACHE_WINDOW];
    assert_true((window->end - window->first) * RIG_PAGE_TOKENS <
                holding->shape.window + scheduler->config.limits.rows + 3 * RIG_PAGE_TOKENS);

    const struct states *states = &holding->states;
    assert_true(states->spare == NO_PAGE || sequence->request.constraint || sequence->rows);
    count_holder(scheduler, states->own, CACHE_STATE, holders);
    count_holder(scheduler, states->spare, CACHE_STATE, holders);
    count_holder(scheduler, states->saved, CACHE_STATE, holders);
    for (uint32_t i = 0; i < states->span_count; i++)
        if (states->spans[i].saves)
            count_holder(scheduler, states->spans[i].block, CACHE_STATE, holders);
}

void rig_check_books(const struct rig *rig)
{
    const struct scheduler *scheduler = &rig->scheduler;
    const struct pool *pool = &scheduler->pool;
    uint32_t *holders = xcalloc(pool->pages, sizeof *holders);
    check_residents(scheduler, holders);
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        check_holding(scheduler, sequence, holders);
    check_tenants(scheduler);
    const struct prefix_cache *cache = &scheduler->cache;
    uint32_t counts[PAGE_USE_COUNT] = {0}, by_group[PAGE_USE_COUNT][CACHE_GROUPS] = {0};
    for (uint32_t page = 0; page < pool->pages; page++) {
        const struct cache_page *entry = &cache->pages[page];
        counts[pool->uses[page]]++;
        by_group[pool->uses[page]][entry->group]++;
        if (pool->uses[page] == PAGE_KV)
            assert_true(holders[page] && (!entry->holders || holders[page] == entry->holders));
    }
    assert_memory_equal(counts, pool->counts, sizeof counts);
    assert_memory_equal(by_group[PAGE_KV], cache->held_pages, sizeof cache->held_pages);
    assert_memory_equal(by_group[PAGE_CACHED], cache->cached_pages, sizeof cache->cached_pages);
    free(holders);
}
