/* resolve.c - from what a request calls its adapter to held versions and weights. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define DIGEST_PREFIX "sha256:"
#define FEWEST_DIGEST_DIGITS 8
#define MAX_TERM_BYTES (MAX_NAME_BYTES + 128)
#define MAX_WEIGHT 1000

struct lookup {
    struct catalog *catalog;
    const char *visible;
    bool for_operator;
    bool one_term;
    const struct reader *reader; /* or NULL, for one who knows every name */
};

/* ---- One term */

/* To a caller who may read none of its versions, a name does not exist. */
static bool is_secret(const struct lookup *lookup, const struct adapter *adapter)
{
    for (size_t i = 0; i < adapter->count; i++) {
        const struct version *version = &adapter->versions[i];
        if (!version->restricted || !lookup->reader || !lookup->reader->may_read ||
            lookup->reader->may_read(lookup->reader->context, version->source))
            return false;
    }
    return true;
}

/* The adapter that NAME or NAME@VERSION is of. */
static struct adapter *adapter_of(const struct lookup *lookup, const char *term)
{
    struct adapter *adapter = table_get(&lookup->catalog->adapters, term, strcspn(term, "@"));
    bool exists = adapter && catalog_name_matches(lookup->visible, adapter->name) &&
                  !is_secret(lookup, adapter);
    return exists ? adapter : NULL;
}

static bool is_number(const char *text)
{
    return *text && strlen(text) < 10 && !text[strspn(text, "0123456789")];
}

static bool is_digest(const char *text)
{
    if (!text_starts_with(text, DIGEST_PREFIX))
        return false;
    const char *hex = text + strlen(DIGEST_PREFIX);
    return strlen(hex) >= FEWEST_DIGEST_DIGITS && !hex[strspn(hex, "0123456789abcdefABCDEF")];
}

static struct version *version_by_digest(const struct adapter *adapter, const char *hex)
{
    struct version *found = NULL;
    for (size_t i = 0; i < adapter->count; i++) {
        struct version *version = &adapter->versions[i];
        if (strncasecmp(digest_text(&version->content->digest).text, hex, strlen(hex)) != 0)
            continue;
        if (found && !digest_equal(&found->content->digest, &version->content->digest))
            return NULL;
        found = version;
    }
    return found;
}

static struct version *choose_version(const struct lookup *lookup, struct adapter *adapter,
                                      const char *which, struct draw *draw, struct error *err)
{
    struct version *version = NULL;
    if (!which) {
        uint64_t session = lookup->reader ? lookup->reader->session : NO_SESSION;
        version =
            adapter_version(adapter, lookup->for_operator ? adapter->state.live
                                                          : adapter_draw(adapter, session, draw));
        if (!version)
            error_set(err, ERR_CONFLICT, "",
                      "'%s' has no live version; run `loractl promote %s@%u`", adapter->name,
                      adapter->name, adapter->versions[adapter->count - 1].number);
        return version;
    }
    if (is_number(which))
        version = adapter_version(adapter, strtoul(which, NULL, 10));
    else if (is_digest(which))
        version = version_by_digest(adapter, which + strlen(DIGEST_PREFIX));
    if (!version)
        adapter_fail_no_version(adapter, which, err);
    return version;
}

static void append_term(struct selection *selection, struct selected term)
{
    internals_of(content_hold(term.content))->selections++;
    term.label = xasprintf("%s@%u", term.name, term.number);
    content_table_relabel(term.content, term.label);
    term.name = xstrdup(term.name);
    term.restricted_source = term.restricted_source ? xstrdup(term.restricted_source) : NULL;
    selection->terms = xreallocarray(selection->terms, selection->count + 1, sizeof term);
    selection->terms[selection->count++] = term;
}

static bool add_term(const struct lookup *lookup, const char *term, float weight,
                     struct selection *selection, struct error *err)
{
    struct adapter *adapter = adapter_of(lookup, term);
    if (!adapter) {
        char *name = xmemdup(term, strcspn(term, "@"));
        catalog_fail_unknown(lookup->catalog, name, lookup->visible, err);
        free(name);
        return false;
    }
    if (adapter->state.disabled && !lookup->for_operator)
        return fail(err, ERR_CONFLICT, "'%s' is disabled; `loractl enable %s` serves it again",
                    adapter->name, adapter->name);
    const char *at = strchr(term, '@');
    struct version *version =
        choose_version(lookup, adapter, at ? at + 1 : NULL, &selection->draw, err);
    if (!version || !version_check_servable(lookup->catalog, adapter, version, err))
        return false;

    for (uint32_t i = 0; i < selection->count; i++)
        if (selection->terms[i].content == version->content) {
            selection->terms[i].weight += weight;
            return true;
        }
    append_term(selection, (struct selected){
                               .content = version->content,
                               .weight = weight,
                               .name = adapter->name,
                               .number = version->number,
                               .restricted_source = version->restricted ? version->source : NULL,
                               .defaults = version->defaults,
                           });
    return true;
}

/* ---- Mixes */

struct weighted {
    char term[MAX_TERM_BYTES];
    double weight;
    size_t length; /* of TERM:WEIGHT */
};

static bool split_weight(const char *text, size_t length, struct weighted *out)
{
    out->length = length;
    while (length > 0 && text[length - 1] == ' ')
        length--;
    memcpy(out->term, text, length);
    out->term[length] = '\0';
    char *colon = strrchr(out->term, ':');
    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "0123456789.eE+-")])
        return false;
    char *end = NULL;
    out->weight = strtod(colon + 1, &end);
    *colon = '\0';
    return !*end;
}

/* A name may hold '+', so this takes the shortest TERM:WEIGHT whose name is known, and failing that
 * the shortest. */
static bool next_weighted(const struct lookup *lookup, const char *text, struct weighted *out)
{
    bool found = false;
    for (size_t length = 0; length < MAX_TERM_BYTES; length++) {
        struct weighted candidate;
        if ((text[length] == '+' || !text[length]) && split_weight(text, length, &candidate)) {
            bool known = adapter_of(lookup, candidate.term);
            if (known || !found)
                *out = candidate;
            if (known)
                return true;
            found = true;
        }
        if (!text[length])
            break;
    }
    return found;
}

static bool add_mix(const struct lookup *lookup, const char *text, struct selection *selection,
                    struct error *err)
{
    for (int count = 0; count < MAX_MIX_TERMS; count++) {
        struct weighted next;
        if (!next_weighted(lookup, text, &next))
            return fail(err, ERR_INVALID,
                        "'%.100s' is not NAME:WEIGHT; a mix is written as 'a:0.7+b:0.3'", text);
        if (fabs(next.weight) > MAX_WEIGHT)
            return fail(err, ERR_INVALID, "the weight of '%s' must be between -%d and %d",
                        next.term, MAX_WEIGHT, MAX_WEIGHT);
        if (!add_term(lookup, next.term, next.weight, selection, err))
            return false;
        if (!text[next.length])
            return true;
        text += next.length + 1;
        text += strspn(text, " "); /* no name starts with a space */
    }
    return fail(err, ERR_INVALID, "a mix has at most %d terms", MAX_MIX_TERMS);
}

static bool is_plain(const struct selection *selection)
{
    return selection->count == 1 && selection->terms[0].weight == 1;
}

static bool check_mixable(const struct selection *selection, struct error *err)
{
    const struct selected *first = &selection->terms[0];
    for (uint32_t i = 0; !is_plain(selection) && i < selection->count; i++) {
        const struct selected *term = &selection->terms[i];
        if (term->content->unmixable)
            return fail(err, ERR_INVALID,
                        "%s %s, so it can't be mixed or weighted; request it alone", term->label,
                        term->content->unmixable);
        if (!digest_equal(&internals_of(term->content)->own.tokenizer,
                          &internals_of(first->content)->own.tokenizer))
            return fail(err, ERR_INVALID,
                        "%s and %s have different tokenizers, so they can't be mixed; a trainer "
                        "may have saved a rewritten one, so if no tokens were added, import the "
                        "adapter without its tokenizer's files",
                        first->label, term->label);
    }
    return true;
}

static int by_digest(const void *left, const void *right)
{
    const struct selected *a = left, *b = right;
    return memcmp(&a->content->digest, &b->content->digest, sizeof(struct digest));
}

/* The label keeps the order of the request; the terms and the digest don't depend on it. */
static void finish(struct selection *selection)
{
    if (is_plain(selection)) {
        selection->label = xstrdup(selection->terms[0].label);
        selection->digest = selection->terms[0].content->digest;
        return;
    }
    selection->draw = (struct draw){0}; /* How a mix fares says little about one term. */
    struct buffer label = {0};
    for (uint32_t i = 0; i < selection->count; i++)
        buffer_printf(&label, "%s%s:%g", i ? "+" : "", selection->terms[i].label,
                      selection->terms[i].weight);
    selection->label = buffer_take(&label);

    qsort(selection->terms, selection->count, sizeof *selection->terms, by_digest);
    struct hasher *hasher = hasher_new();
    for (uint32_t i = 0; i < selection->count; i++) {
        hasher_add(hasher, &selection->terms[i].content->digest, sizeof(struct digest));
        hasher_add(hasher, &selection->terms[i].weight, sizeof(float));
    }
    selection->digest = hasher_finish(hasher);
}

static bool is_mix(const struct lookup *lookup, const char *text)
{
    const char *at = strchr(text, '@');
    if (lookup->one_term ||
        (adapter_of(lookup, text) && (!at || is_number(at + 1) || is_digest(at + 1))))
        return false;
    struct weighted first;
    return next_weighted(lookup, text, &first);
}

static bool look_up(const struct lookup *lookup, const char *text, struct selection *out,
                    struct error *err)
{
    *out = (struct selection){0};
    pthread_rwlock_rdlock(&lookup->catalog->view);
    bool ok = is_mix(lookup, text) ? add_mix(lookup, text, out, err)
                                   : add_term(lookup, text, 1, out, err);
    pthread_rwlock_unlock(&lookup->catalog->view);
    if (!ok || !check_mixable(out, err)) {
        selection_free(out);
        return false;
    }
    finish(out);
    return true;
}

bool catalog_resolve(struct catalog *catalog, const char *text, const char *visible,
                     struct selection *out, struct error *err)
{
    return look_up(&(struct lookup){catalog, .visible = visible}, text, out, err);
}

bool catalog_resolve_for(struct catalog *catalog, const char *text, const char *visible,
                         const struct reader *reader, struct selection *out, struct error *err)
{
    return look_up(&(struct lookup){catalog, visible, .reader = reader}, text, out, err);
}

bool catalog_find(struct catalog *catalog, const char *text, struct selection *out,
                  struct error *err)
{
    return look_up(&(struct lookup){catalog, .for_operator = true, .one_term = true}, text, out,
                   err);
}

bool catalog_find_mix(struct catalog *catalog, const char *text, struct selection *out,
                      struct error *err)
{
    return look_up(&(struct lookup){catalog, .for_operator = true}, text, out, err);
}

/* It does not resolve as a request would, because that would count as a draw for the canary. */
bool catalog_check_default(struct catalog *catalog, struct error *err)
{
    struct selection selection;
    if (!catalog_find(catalog, catalog->limits.default_adapter, &selection, err))
        return false;
    const char *name = selection.terms->name;
    pthread_rwlock_rdlock(&catalog->view);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    bool ok = (adapter && !adapter->state.disabled) ||
              fail(err, ERR_CONFLICT, "'%s' is disabled; `loractl enable %s` serves it again", name,
                   name);
    pthread_rwlock_unlock(&catalog->view);
    selection_free(&selection);
    return ok;
}
