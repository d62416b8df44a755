/* key.h - finds the key for S3 where botocore would, and renews a temporary one.
 *
 * The order is: the variables; the profile's role; a web identity; the profile's key; a container's
 * endpoint. A way that lorad lacks is an error where botocore would take it, so that another
 * identity never stands in unnoticed. The process keeps the last temporary key.
 */
#pragma once

#include "hub/s3/client.h"

/* Finding no key is no error. Any thread may call it. */
bool aws_key_get(const struct aws_config *config, const struct hub_request *request,
                 struct aws_key *out, struct error *err);

/* A server has called the key expired, so the next one is fetched anew. */
void aws_key_forget(const struct aws_key *key);
