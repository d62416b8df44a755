/* state.c - where an open store keeps its things. */
#include "adapters/store/state.h"

#include "base/memory.h"

const char *store_folder(const struct store *store)
{
    return store->folder;
}

struct database *store_database(struct store *store)
{
    return store->db;
}

char *store_path(const struct store *store, const char *area, const struct digest *digest)
{
    return xasprintf("%s/%s/%s", store->folder, area, digest_text(digest).text);
}
