#include "hub/cache/etag.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

#include "base/files/file.h"
#include "base/size.h"

enum {
    SHA256_DIGITS = 64
};

static bool has_digest(const char *etag, bool as_git, int fd, uint64_t size_bytes,
                       const atomic_bool *cancel)
{
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool ok =
        hash && EVP_DigestInit(hash, strlen(etag) == SHA256_DIGITS ? EVP_sha256() : EVP_sha1());
    char piece[1 << 16];
    if (ok && as_git) {
        snprintf(piece, sizeof piece, "blob %" PRIu64, size_bytes);
        EVP_DigestUpdate(hash, piece, strlen(piece) + 1);
    }
    struct error ignored;
    for (uint64_t at = 0; ok && at < size_bytes; at += sizeof piece) {
        size_t length = MIN(sizeof piece, size_bytes - at);
        ok = !(cancel && *cancel) && file_read_at(fd, etag, piece, length, at, &ignored) &&
             EVP_DigestUpdate(hash, piece, length);
    }
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    ok = ok && EVP_DigestFinal_ex(hash, digest, &length);
    EVP_MD_CTX_free(hash);
    for (size_t i = 0; i < length; i++)
        snprintf(piece + 2 * i, 3, "%02x", digest[i]);
    return ok && strcmp(piece, etag) == 0;
}

/* The usual form for the length comes first, so that a good file is read once. */
bool etag_matches(const char *etag, int fd, uint64_t size_bytes, const atomic_bool *cancel)
{
    bool as_git = strlen(etag) != SHA256_DIGITS;
    return has_digest(etag, as_git, fd, size_bytes, cancel) ||
           has_digest(etag, !as_git, fd, size_bytes, cancel);
}
