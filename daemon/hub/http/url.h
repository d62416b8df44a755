/* url.h - addresses. Each returned string is the caller's to free. */
#pragma once

#include <stdbool.h>

/* Percent-encodes all but unreserved characters and, if asked, slashes. */
char *url_escape(const char *text, bool keep_slashes);

/* Where a redirect or link from `base` leads. NULL unless that is HTTPS, or HTTP from HTTP. */
char *url_follow(const char *base, const char *reference);

/* "scheme://host:port", or NULL. It holds no password or signature, so messages may show it. */
char *url_origin(const char *url);

/* The target of rel="next" in the value of a Link header, or NULL. */
char *url_next_link(const char *header);
