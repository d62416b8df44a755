/* issuers.h - the servers that hand out temporary keys: STS, and a container's endpoint.
 *
 * Each is asked only where a variable or the profile says so. An instance's metadata service is
 * never asked.
 */
#pragma once

#include "hub/s3/client.h"

struct aws_role {
    const char *arn;

    /* These may be NULL. */
    const char *session_name, *external_id, *duration_seconds;
};

/* STS's AssumeRoleWithWebIdentity. The file is read each time, because its token is replaced. */
bool aws_key_for_web_identity(const struct aws_config *config, const struct hub_request *request,
                              struct aws_role role, const char *token_path, struct aws_key *out,
                              struct error *err);

/* STS's AssumeRole, signed with the key in *key, which it replaces. */
bool aws_key_for_role(const struct aws_config *config, const struct hub_request *request,
                      struct aws_role role, struct aws_key *key, struct error *err);

/* Whether a variable names a container's endpoint. */
bool aws_has_container(void);
bool aws_key_for_container(const struct aws_config *config, const struct hub_request *request,
                           struct aws_key *out, struct error *err);

/* Fills the key from its parts, of which the last two may be NULL. `expiry` is in ISO 8601. */
bool aws_key_set(struct aws_key *key, const char *origin, const char *id, const char *secret,
                 const char *session_token, const char *expiry, struct error *err);
