/* client.h - the hub's client, set up to talk to S3, STS or a container's endpoint. */
#pragma once

#include "hub/http/client.h"
#include "hub/s3/config.h"

/* Plain data. An empty id is no key, and then requests are anonymous. */
struct aws_key {
    char id[256];
    char secret[256];
    char session_token[16384];
    char origin[160];   /* where it came from, for messages */
    int64_t expires_ms; /* since 1970; 0 when unknown */
};

/* It must stay where it is while it is open. */
struct aws_client {
    struct hub_settings settings;
    struct hub_client http;
};

/* `endpoint_variable` is what a message tells the user to check. The request gives the name for the
 * log, the cancel flag and whom to tell of waits. Close `http` even if this fails. */
bool aws_client_open(struct aws_client *client, const struct aws_config *config, const char *url,
                     const char *endpoint_variable, const struct hub_request *request,
                     struct error *err);

/* Signs the requests from now on with version 4, and drops the headers that were added. */
void aws_client_sign(struct aws_client *client, const struct aws_key *key, const char *region,
                     const char *service);

/* The text of the first element of that name, to be freed. Empty when there is none. */
char *aws_xml_text(const char *xml, const char *element);

/* Adds the Code and Message of an error document to `err`, and returns false. */
bool aws_quote_error(const char *xml, const char *secret, struct error *err);
