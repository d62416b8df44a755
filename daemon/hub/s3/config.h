/* config.h - AWS's settings, from its variables and profile files, in botocore's order. */
#pragma once

#include "base/json/json.h"

/* A section is an object of strings, and a nested setting has a key such as "s3.endpoint_url". */
struct aws_config {
    const char *profile_name;
    json_t *profile;     /* borrowed from `profiles`; NULL if there is no default one */
    json_t *profiles;    /* of both files together, by name */
    json_t *credentials; /* those of the credentials file alone */
    json_t *services;
    const char *region;
};

/* Free it even if this fails. */
bool aws_config_read(struct aws_config *config, struct error *err);
void aws_config_free(struct aws_config *config);

/* The variable, else the section's setting, else NULL. The variable's name may be NULL. */
const char *aws_setting(const char *variable_name, const json_t *section, const char *key);

enum aws_service {
    AWS_S3,
    AWS_STS,
};

/* The server that replaces Amazon's for the service, or NULL. */
const char *aws_own_endpoint(const struct aws_config *config, enum aws_service service);

/* That one, or else Amazon's in the region, with no slash at its end. The caller frees it. */
char *aws_endpoint(const struct aws_config *config, enum aws_service service, const char *region);

bool aws_is_region(const char *text);
