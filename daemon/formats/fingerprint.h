/* fingerprint.h - two ways to tell base models apart.
 *
 * The fingerprint says which model it is. Catalogs and manifests store it, so what goes into it
 * must never change. The checksum says whether a single byte differs. Only what can be made again
 * depends on it.
 */
#pragma once

#include <stdatomic.h>

#include "base/digest.h"
#include "formats/checkpoint.h"

/* From the shape, the norm's epsilon and samples of every tensor. It does not depend on paths,
 * sharding, position scaling or quantization at load. */
struct digest checkpoint_fingerprint(const struct checkpoint *checkpoint);

/* The same for a model that has no checkpoint, because its weights are generated. */
struct digest model_fingerprint(const struct model_config *model);

/* Reads every weight, on all cores. It does not depend on paths or sharding. Once `cancel`, which
 * may be NULL, is set, it soon returns a value that means nothing. */
struct digest checkpoint_checksum(const struct checkpoint *checkpoint, const atomic_bool *cancel);
