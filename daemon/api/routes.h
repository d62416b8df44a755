/* routes.h - the table of routes: who may call each, when, and what answers it. */
#pragma once

#include "api/http/http.h"

/* Its context is the struct api. */
http_handler routes_dispatch;

/* 405 for a path that takes another method, or with NULL, 404. */
void routes_refuse(struct exchange *exchange, const char *allowed_method);
