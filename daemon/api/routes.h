/* routes.h - the table of routes: who may call each, when, and what answers it. */
#pragma once

#include "api/api.h"
#include "api/service.h"

struct router {
    struct api *api;
    const char *root_path;         /* a prefix that routes may have; or NULL */
    const struct service *service; /* to be read only while the API has its replicas */
};

/* Their context is the struct router. */
http_handler routes_dispatch;
http_error_former routes_error_json;
