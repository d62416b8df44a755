#include "hub/http/refusal.h"

#include <stdlib.h>
#include <string.h>

#include "base/json/json.h"
#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/utf8.h"

enum {
    QUOTE_LIMIT_BYTES = 280
};

bool refusal_is_passing(long status)
{
    return status == 408 || status == 429 || (status >= 500 && status != 501);
}

bool refusal_gated(bool sent_token, struct error *err)
{
    return fail(err, ERR_FORBIDDEN, "the repository is gated; request access on its hub page %s",
                sent_token ? "with the account that owns the token" : "and set HF_TOKEN");
}

bool refusal_quote(const char *words, const char *secret, struct error *err)
{
    struct buffer quote = {0};
    while (*words && quote.length < QUOTE_LIMIT_BYTES) {
        size_t taken = strspn(words, " \t\r\n");
        if (taken > 0) {
            buffer_append_text(&quote, quote.length && words[taken] ? " " : "");
        } else if (secret && *secret && text_starts_with(words, secret)) {
            buffer_append_text(&quote, "[token]");
            taken = strlen(secret);
        } else {
            utf8_scan(words, strnlen(words, 4), &taken);
            utf8_append_escaped(&quote, words, taken);
        }
        words += taken;
    }
    if (quote.length)
        error_set(err, err->code, "", "%s (it says: %s%s)", err->message, quote.data,
                  *words ? "..." : "");
    buffer_free(&quote);
    return false;
}

/* The hub explains itself in a header, in one of a few forms of JSON, or in plain text. */
static bool quote_hub(const struct refusal *refusal, struct error *err)
{
    if (*refusal->message)
        return refusal_quote(refusal->message, refusal->token, err);
    struct error ignored;
    json_t *body = json_parse(refusal->body, strlen(refusal->body), "the answer", &ignored);
    const json_t *places[] = {
        json_field(body, "error_description"),
        json_field(body, "error"),
        json_array_get(json_field(body, "error"), 0),
        json_field(json_array_get(json_field(body, "errors"), 0), "message"),
    };
    const char *words = body || strchr(refusal->body, '<') ? NULL : refusal->body;
    for (size_t i = 0; !words && i < COUNT_OF(places); i++)
        words = json_string_value(places[i]);
    refusal_quote(words ? words : "", refusal->token, err);
    json_decref(body);
    return false;
}

static bool explain_status(const struct refusal *refusal, struct error *err)
{
    if (refusal->from_hub && refusal->status == 401)
        return fail(err, ERR_UNAUTHORIZED,
                    "the hub rejected the token, which may have expired; set HF_TOKEN to a valid "
                    "one, or run `hf auth login`");
    if (refusal->status == 402 || strcmp(refusal->code, "EgressLimitReached") == 0)
        return fail(err, ERR_UNAVAILABLE, "%s reports that a quota is used up (HTTP %ld)",
                    refusal->origin, refusal->status);
    if (refusal->from_hub && refusal->status == 403)
        return fail(err, ERR_FORBIDDEN,
                    "%s denied access (HTTP 403); set HF_TOKEN to a token that may read this",
                    refusal->origin);
    if (refusal->status == 429)
        return fail(err, ERR_OVERLOADED, "%s is limiting requests (HTTP 429); try again later%s",
                    refusal->origin,
                    refusal->from_hub && !refusal->token ? ", or set HF_TOKEN" : "");
    return fail(err, ERR_NETWORK, "%s answered HTTP %ld%s", refusal->origin, refusal->status,
                refusal_is_passing(refusal->status) ? "; try again later" : "");
}

bool refusal_explain(const struct refusal *refusal, struct error *err)
{
    /* A download host's page may repeat the signed address, so it is not quoted. */
    if (!refusal->from_hub)
        return explain_status(refusal, err);
    if (refusal_is_passing(refusal->status))
        return explain_status(refusal, err) || quote_hub(refusal, err);

    /* The headers say more than the status: a gated repository answers 401 or 403. */
    if (strcmp(refusal->code, "GatedRepo") == 0)
        return refusal_gated(refusal->token, err);
    if (strcmp(refusal->code, "RevisionNotFound") == 0)
        return fail(err, ERR_NOT_FOUND,
                    "no such revision; after '@' give a branch, tag or commit of the repository");
    if (strcmp(refusal->code, "EntryNotFound") == 0)
        return fail(err, ERR_NOT_FOUND, "the hub has no such file at this commit");
    if (strstr(refusal->message, "is disabled"))
        return fail(err, ERR_FORBIDDEN, "the hub has disabled this repository");

    if (refusal->status == 401 && !refusal->token)
        return fail(
            err, ERR_UNAUTHORIZED,
            "the repository is private or does not exist, and the hub says which only with a "
            "token; check the name, or start lorad with HF_TOKEN");
    if (refusal->status == 404 ||
        (refusal->status != 401 && strcmp(refusal->code, "RepoNotFound") == 0))
        return fail(err, ERR_NOT_FOUND, "no such repository; check the name%s",
                    refusal->token ? ", and that the token may read it" : "");
    return explain_status(refusal, err) || quote_hub(refusal, err);
}
