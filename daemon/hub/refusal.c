#include "hub/refusal.h"

#include <string.h>

bool refusal_is_passing(long status)
{
    return status == 408 || status == 429 || (status >= 500 && status != 501);
}

bool refusal_gated(bool sent_token, struct error *err)
{
    return fail(err, ERR_FORBIDDEN, "the repository is gated; request access on its hub page %s",
                sent_token ? "with the account that owns the token" : "and set HF_TOKEN");
}

static bool explain_status(const struct refusal *refusal, struct error *err)
{
    if (refusal->status == 429)
        return fail(err, ERR_OVERLOADED, "%s is limiting requests (HTTP 429); try again later%s",
                    refusal->origin,
                    refusal->from_hub && !refusal->sent_token ? ", or set HF_TOKEN" : "");
    return fail(err, ERR_NETWORK, "%s answered HTTP %ld%s", refusal->origin, refusal->status,
                refusal_is_passing(refusal->status) ? "; try again later" : "");
}

bool refusal_explain(const struct refusal *refusal, struct error *err)
{
    if (!refusal->from_hub || refusal_is_passing(refusal->status))
        return explain_status(refusal, err);

    /* The headers say more than the status: a gated repository answers 401 or 403. */
    if (strcmp(refusal->code, "GatedRepo") == 0)
        return refusal_gated(refusal->sent_token, err);
    if (strcmp(refusal->code, "RevisionNotFound") == 0)
        return fail(err, ERR_NOT_FOUND,
                    "no such revision; after '@' give a branch, tag or commit of the repository");
    if (strcmp(refusal->code, "EntryNotFound") == 0)
        return fail(err, ERR_NOT_FOUND, "the hub has no such file at this commit");
    if (strstr(refusal->message, "is disabled"))
        return fail(err, ERR_FORBIDDEN, "the hub has disabled this repository");

    if (refusal->status == 401 && !refusal->sent_token)
        return fail(
            err, ERR_UNAUTHORIZED,
            "the repository is private or does not exist, and the hub says which only with a "
            "token; check the name, or start lorad with HF_TOKEN");
    if (refusal->status == 404 || (strcmp(refusal->code, "RepoNotFound") == 0 &&
                                   !strstr(refusal->message, "Invalid credentials")))
        return fail(err, ERR_NOT_FOUND, "no such repository; check the name%s",
                    refusal->sent_token ? ", and that the token may read it" : "");
    if (refusal->status == 401)
        return fail(err, ERR_UNAUTHORIZED,
                    "the hub rejected the token; set HF_TOKEN to a valid one, or log in again");
    if (refusal->status == 403)
        return fail(err, ERR_FORBIDDEN,
                    "%s denied access (HTTP 403); set HF_TOKEN to a token that may read this",
                    refusal->origin);
    return explain_status(refusal, err);
}
