#include "api/access/grants.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "formats/peft/peft.h"
#include "hub/hub.h"

/* How long a revoked token goes on working. */
#define GRANT_US 60000000

/* Each pair has one place. Two that share it only cost more questions to the hub. */
#define PLACES 8192

struct grant {
    struct digest pair;
    int64_t ends_us;
};

struct grants {
    pthread_mutex_t lock;
    struct grant places[PLACES];
};

struct grants *grants_new(void)
{
    struct grants *grants = xcalloc(1, sizeof *grants);
    pthread_mutex_init(&grants->lock, NULL);
    return grants;
}

void grants_free(struct grants *grants)
{
    if (grants)
        pthread_mutex_destroy(&grants->lock);
    free(grants);
}

static struct digest pair_digest(const char *source, const char *token)
{
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, source, strlen(source) + 1);
    hasher_add(hasher, token, strlen(token));
    return hasher_finish(hasher);
}

static struct grant *place_of(struct grants *grants, const struct digest *pair)
{
    return &grants->places[(pair->bytes[0] << 8 | pair->bytes[1]) % PLACES];
}

bool grants_have(struct grants *grants, const char *source, const char *token)
{
    struct digest pair = pair_digest(source, token);
    pthread_mutex_lock(&grants->lock);
    struct grant grant = *place_of(grants, &pair);
    pthread_mutex_unlock(&grants->lock);
    return digest_equal(&grant.pair, &pair) && clock_now_us() < grant.ends_us;
}

bool grants_obtain(struct grants *grants, const char *source, const char *token, struct error *err)
{
    if (!hub_check_readable(source, PEFT_CONFIG_FILE, token, err))
        return false;
    struct grant grant = {pair_digest(source, token), clock_now_us() + GRANT_US};
    pthread_mutex_lock(&grants->lock);
    *place_of(grants, &grant.pair) = grant;
    pthread_mutex_unlock(&grants->lock);
    return true;
}
