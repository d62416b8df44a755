/* digest.c - chooses the digest under which an import's content is stored.
 *
 * A digest is of what the files do to this base, and leaves out saved weights that equal the
 * base's. Versions with one digest share one set of files. So two adapters that differ only in such
 * copies must not share a digest: on another base they answer differently.
 */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/import/state.h"
#include "formats/peft/peft.h"

static struct digest digest_pair(const struct digest *first, const void *second, size_t size_bytes)
{
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, first, sizeof *first);
    hasher_add(hasher, second, size_bytes);
    return hasher_finish(hasher);
}

struct digest import_plain_digest(const struct peft_adapter *peft, const struct text_digests *text)
{
    struct digest effect = peft_digest(peft);
    const struct digest parts[] = {text->tokenizer, text->chat, text->end_tokens};
    return digest_pair(&effect, parts, sizeof parts);
}

struct digest import_files_digest(const struct import *import)
{
    struct digest all = {0};
    for (size_t i = 0; i < import->files.count; i++)
        all = digest_pair(&all, &import->files.items[i].blob, sizeof all);
    return all;
}

/* What the catalog has of these files, and under their plain digest. */
struct lookup {
    struct digest same_files; /* a content with just these files, or zeros */
    bool other_weights;       /* the plain digest is stored, with another weights file */
    bool expected_is_free;    /* the expected digest is not stored, or with just these files */
    bool given_before;        /* the name had it when all such files still shared one digest */
};

static bool look_up(const struct import *import, struct lookup *out, struct error *err)
{
    struct database *db = import->catalog->db;
    const struct digest *plain = &import->plain_digest;
    struct file_list stored = {0};
    database_begin_read(db);
    out->same_files = db_content_with_files(db, &import->files, plain);
    json_decref(db_content(db, plain, &stored));
    out->other_weights = stored.count && !digest_equal(file_list_weights(&stored),
                                                       file_list_weights(&import->files));
    out->given_before = db_name_had_in_schema_1(db, import->request->name, plain);
    const struct digest *expected = import->request->expected_digest;
    if (expected) {
        struct digest same = db_content_with_files(db, &import->files, expected);
        json_t *details = db_content(db, expected, &stored);
        out->expected_is_free = !details || digest_equal(&same, expected);
        json_decref(details);
    }
    free(stored.items);
    return database_finish(db, err);
}

/* `if_equal_here` asks only that the stored files do the same to this base. */
static bool may_share_files(const struct import *import, bool if_equal_here)
{
    struct binding stored;
    struct error ignored; /* Then it is damaged, and only the import's own side is known. */
    bool opened = binding_open_stored(&import->catalog->contents, &import->plain_digest,
                                      VERIFY_NOTHING, &stored, &ignored);
    bool shares = !peft_summary(import->binding.peft)->saves_weights &&
                  !(opened && peft_summary(stored.peft)->saves_weights);
    if (!shares && opened && if_equal_here) {
        struct digest here = import_plain_digest(stored.peft, &import->binding.row.text);
        shares = digest_equal(&here, &import->plain_digest);
    }
    binding_close(&stored);
    return shares;
}

/* A version keeps its digest when the base changes, so its export has one that this base would not
 * give. The same files are then the same content. */
static bool comes_from_another_base(const struct import *import)
{
    struct digest files = file_list_digest(&import->files);
    return import->binding.row.saves_weights &&
           digest_equal(&files, &import->request->files_digest);
}

bool import_choose_digest(const struct import *import, struct digest *out, struct error *err)
{
    const struct digest *expected = import->request->expected_digest,
                        *plain = &import->plain_digest;
    struct digest apart = digest_pair(plain, file_list_weights(&import->files), sizeof apart);
    bool expects_plain = expected && digest_equal(expected, plain);
    struct lookup found = {0};
    if (!look_up(import, &found, err))
        return false;
    if (expected && (digest_equal(expected, &apart) ||
                     (found.expected_is_free && comes_from_another_base(import))))
        *out = *expected;
    else if (digest_is_set(&found.same_files) && !expects_plain)
        *out = found.same_files; /* even if it was stored for another base */
    else if (!found.other_weights || may_share_files(import, expects_plain || found.given_before))
        *out = *plain;
    else
        *out = apart;
    return !expected || digest_equal(expected, out) ||
           fail(err, ERR_CONFLICT, "%s: it now holds sha256:%.12s, not the expected sha256:%.12s",
                import->source, digest_text(out).text, digest_text(expected).text);
}
