/* flashway for C99, older C++ and other languages. Link flashway::c. docs/c.md is the manual, and
 * docs/api.md says what each field means.
 *
 * A field that is zero has its default. A struct that starts with `size` may grow in later
 * releases: set that field to its sizeof, and old programs and old libraries keep working. Calls
 * borrow all memory, and write nothing if they refuse an argument. No function throws. */
#ifndef FLASHWAY_C_API_H_
#define FLASHWAY_C_API_H_

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(FLASHWAY_C_BUILDING)
#define FLASHWAY_C_API __declspec(dllexport)
#elif defined(FLASHWAY_C_BUILDING)
#define FLASHWAY_C_API __attribute__((visibility("default")))
#else
#define FLASHWAY_C_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum flashway_status {
  FLASHWAY_OK = 0,
  FLASHWAY_INVALID_ARGUMENT = 1,
  FLASHWAY_OUT_OF_MEMORY = 2,
  FLASHWAY_FAILED = 3,
  FLASHWAY_CACHE_FULL = 4
} flashway_status;

/* Why this thread's last call failed. The text is valid until its next failure. */
FLASHWAY_C_API const char* flashway_last_error(void);

/* The name of the instruction set that calls run on, such as "AVX2". */
FLASHWAY_C_API const char* flashway_active_target(void);

/* ---- Tensors and lists */

enum {
  FLASHWAY_F32,
  FLASHWAY_BF16,
  FLASHWAY_F16,
  FLASHWAY_I8,
  FLASHWAY_I32,
  FLASHWAY_I64,
  FLASHWAY_I4,
  /* ggml's block formats, for k and v beside a q of FLASHWAY_F32. Their strides count blocks. */
  FLASHWAY_Q8_0,
  FLASHWAY_Q4_0,
  FLASHWAY_Q4_1,
  FLASHWAY_Q5_0,
  FLASHWAY_Q5_1,
  FLASHWAY_IQ4_NL
};

/* [batch, seq, heads, dim], or for a bias or a mask [batch, heads, queries, keys], where an axis of
 * size 1 broadcasts. Strides are in elements. Inputs are never written. All zeros is no tensor. */
typedef struct flashway_tensor {
  void* data;
  int64_t type;
  int64_t shape[4];
  int64_t strides[4];
} flashway_tensor;

/* A contiguous tensor with these sizes. */
FLASHWAY_C_API flashway_tensor flashway_contiguous(const void* data, int64_t type, int64_t first,
                                                   int64_t second, int64_t third, int64_t fourth);

/* FLASHWAY_I32 or FLASHWAY_I64. All zeros is no list. */
typedef struct flashway_ints {
  const void* data;
  int64_t type;
  int64_t count;
} flashway_ints;

/* ---- Masks. Each function that makes one stores it in `*mask`, to be freed by the caller. A mask
 * may be used by several calls at once, and a null one hides nothing. */

typedef struct flashway_mask flashway_mask;

#define FLASHWAY_UNBOUNDED INT64_MAX
enum { FLASHWAY_PADDING_NEGATIVE, FLASHWAY_PADDING_ZERO, FLASHWAY_PADDING_NONE };
enum { FLASHWAY_PREFER_SEGMENTS, FLASHWAY_REQUIRE_SEGMENTS, FLASHWAY_KEEP_DENSE };

FLASHWAY_C_API flashway_status flashway_mask_causal(flashway_mask** mask);
FLASHWAY_C_API flashway_status flashway_mask_window(int64_t left, int64_t right,
                                                    flashway_mask** mask);
FLASHWAY_C_API flashway_status flashway_mask_chunked(int64_t size, flashway_mask** mask);

/* One `length` for all sequences, or else a list. These two masks go on borrowing their lists. */
FLASHWAY_C_API flashway_status flashway_mask_prefix(int64_t length, flashway_ints lengths,
                                                    flashway_mask** mask);
FLASHWAY_C_API flashway_status flashway_mask_segments(flashway_ints q, flashway_ints kv,
                                                      int64_t padding, flashway_mask** mask);

/* Reads a tensor of FLASHWAY_I8 (or bool), _I32 or _I64 now, and keeps a compact form. */
FLASHWAY_C_API flashway_status flashway_mask_dense(const flashway_tensor* visible, int64_t policy,
                                                   flashway_mask** mask);

/* Reads [batch, heads, query blocks, n] lists of key blocks now: FLASHWAY_I32 or _I64. */
FLASHWAY_C_API flashway_status flashway_mask_block_sparse(const flashway_tensor* lists,
                                                          int64_t q_block, int64_t kv_block,
                                                          flashway_mask** mask);

/* Each list has a number for each of 1 to 3 axes. `dilation` may be null. */
FLASHWAY_C_API flashway_status flashway_mask_neighborhood(int64_t axes, const int64_t* grid,
                                                          const int64_t* window,
                                                          const int64_t* dilation,
                                                          flashway_mask** mask);

/* Several threads call `visible` at once, for every pair, with their positions. */
typedef int (*flashway_predicate)(void* context, int64_t sequence, int64_t head, int64_t query,
                                  int64_t key);
FLASHWAY_C_API flashway_status flashway_mask_predicate(flashway_predicate visible, void* context,
                                                       flashway_mask** mask);

/* These keep what they need of their operands, which may be freed at once. */
FLASHWAY_C_API flashway_status flashway_mask_and(const flashway_mask* a, const flashway_mask* b,
                                                 flashway_mask** mask);
FLASHWAY_C_API flashway_status flashway_mask_or(const flashway_mask* a, const flashway_mask* b,
                                                flashway_mask** mask);
FLASHWAY_C_API flashway_status flashway_mask_not(const flashway_mask* a, flashway_mask** mask);
FLASHWAY_C_API flashway_status flashway_mask_per_head(const flashway_mask* const* masks,
                                                      int64_t heads, flashway_mask** mask);

FLASHWAY_C_API void flashway_mask_free(flashway_mask* mask);

/* ---- Scratch memory that calls can reuse, one at a time */

typedef struct flashway_workspace flashway_workspace;

FLASHWAY_C_API flashway_status flashway_workspace_create(flashway_workspace** workspace);
FLASHWAY_C_API void flashway_workspace_free(flashway_workspace* workspace);

/* ---- A team of an engine's own threads, all of which enter each operation */

typedef struct flashway_team flashway_team;

typedef struct flashway_team_member {
  size_t size;
  int64_t number, members;
  void (*barrier)(void* context); /* Returns once every member has called it. */
  void* barrier_context;
  void** shared; /* Room for one pointer, the same for all members. */
} flashway_team_member;

/* Every member calls this at the same point. Member 0 then calls `lead`, whose calls may name the
 * team in their options, and the others work for it. It returns the status that `lead` did, and
 * the others FLASHWAY_OK or FLASHWAY_FAILED to match. */
FLASHWAY_C_API flashway_status flashway_team_run(const flashway_team_member* member,
                                                 flashway_status (*lead)(void* context,
                                                                         flashway_team* team),
                                                 void* context);

/* ---- The calls */

typedef struct flashway_inputs {
  size_t size;
  flashway_tensor q, k, v, bias;

  const float* sinks;
  int64_t sink_count;   /* Of all heads together. */
  int64_t sinks_shared; /* If not 0, every head has all of them. */

  /* Each row's used tokens; no list means from 0, or to the end. If `packed` is not 0, the two
   * lists of beginnings have one more entry than there are sequences, and there are no ends. */
  flashway_ints q_begins, q_ends, kv_begins, kv_ends;
  int64_t packed;

  flashway_ints page_table;
  int64_t pages_per_row; /* The table's width, which it needs. */

  /* If `bias_is_relative` is not 0, the bias is a table whose entry `bias_before` is for distance
   * 0. */
  int64_t bias_is_relative, bias_before;

  /* If this is not 0, the bias is an additive mask, which may have a factor for each query head. */
  int64_t bias_is_additive_mask;
  const float* bias_head_factors;
} flashway_inputs;

typedef struct flashway_outputs {
  size_t size;
  flashway_tensor out; /* Of q's type, or FLASHWAY_F32. */
  float* lse;          /* [batch, heads, queries] */
} flashway_outputs;

typedef struct flashway_gradients {
  size_t size;
  flashway_tensor out; /* These two come in. */
  const float* lse;
  flashway_tensor q, k, v, bias; /* Each of the rest that is given is overwritten. */
  float* sinks;
} flashway_gradients;

enum { FLASHWAY_BIAS_AFTER_CAP, FLASHWAY_BIAS_BEFORE_CAP, FLASHWAY_BIAS_BEFORE_SCALE };
enum { FLASHWAY_POSITIONS_UNSTATED, FLASHWAY_POSITIONS_OFFSET, FLASHWAY_POSITIONS_BOTTOM_RIGHT };
enum {
  FLASHWAY_PRECISION_TENSOR,
  FLASHWAY_PRECISION_BF16,
  FLASHWAY_PRECISION_INT8,
  FLASHWAY_PRECISION_INT16
};

/* Calls job(job_context, i) once for each i below `count`, in any order and on any threads, and
 * returns when all have returned. */
typedef void (*flashway_run_jobs)(void* context, int count, void (*job)(void* job_context, int i),
                                  void* job_context);

/* Several threads call it at once, for every pair, with their positions. */
typedef float (*flashway_score)(void* context, float logit, int64_t sequence, int64_t head,
                                int64_t query, int64_t key);

typedef struct flashway_options {
  size_t size;
  const flashway_mask* mask;
  const float* scale; /* Null for 1 / sqrt(dim). */
  float soft_cap;
  float dropout_rate;
  uint64_t dropout_seed; /* A rate needs one that is not 0. */
  int64_t bias_order;
  const float* alibi_slopes;
  int64_t alibi_slope_count;

  /* The first query's and the first key's position: one value, or else a list with one for each
   * sequence. Offsets of 0 are top left. Bottom right takes only the key's. */
  int64_t positions;
  int64_t q_offset, kv_offset;
  flashway_ints q_offsets, kv_offsets;

  int64_t precision;
  int64_t q_block, kv_block;
  flashway_workspace* workspace;

  /* 0 for flashway's own pool, and 1 for the calling thread alone. More need `run_jobs`. */
  int64_t threads;
  flashway_run_jobs run_jobs;
  void* run_context;

  flashway_score score, score_derivative; /* Only backward needs the second. */
  void* score_context;

  flashway_team* team; /* In place of `threads` and `run_jobs`. */
} flashway_options;

/* `options` may be null. */
FLASHWAY_C_API flashway_status flashway_forward(const flashway_inputs* inputs,
                                                const flashway_outputs* outputs,
                                                const flashway_options* options);
FLASHWAY_C_API flashway_status flashway_backward(const flashway_inputs* inputs,
                                                 const flashway_outputs* outputs,
                                                 const flashway_gradients* gradients,
                                                 const flashway_options* options);
/* `lse` is forward's, and `weights` is FLASHWAY_F32. `inputs` need not have v. */
FLASHWAY_C_API flashway_status flashway_weights(const flashway_inputs* inputs, const float* lse,
                                                const flashway_tensor* weights,
                                                const flashway_options* options);
FLASHWAY_C_API flashway_status flashway_merge(const flashway_outputs* total,
                                              const flashway_outputs* part);

/* Asks `options->mask` now, for a call of the `shape` {batch, heads, queries, keys}, and keeps its
 * answers. It reads the positions in `options`, and the lengths in `inputs`, which may be null. */
FLASHWAY_C_API flashway_status flashway_mask_stored(const int64_t* shape,
                                                    const flashway_inputs* inputs,
                                                    const flashway_options* options,
                                                    flashway_mask** mask);

/* ---- The gated delta rule, as in delta_rule/arguments.h. A state is [sequences, heads, dim,
 * V dim] of FLASHWAY_F32. Of the options, it takes `scale`, `workspace` and those for threads. */

typedef struct flashway_delta_rule_inputs {
  size_t size;
  flashway_tensor q, k, v;
  flashway_tensor g, beta, first_state; /* Each is optional. */

  /* Each row's used tokens, as in flashway_inputs. */
  flashway_ints begins, ends;
  int64_t packed;

  int64_t normalise; /* If this is not 0, q and k are normalised first. */
} flashway_delta_rule_inputs;

typedef struct flashway_delta_rule_outputs {
  size_t size;
  flashway_tensor out;
  flashway_tensor last_state; /* Optional. It may be the very tensor that `first_state` is. */
} flashway_delta_rule_outputs;

typedef struct flashway_delta_rule_gradients {
  size_t size;
  flashway_tensor out, last_state; /* These two come in, and the second is optional. */
  flashway_tensor q, k, v, g, beta, first_state; /* Each that is given is overwritten. */
} flashway_delta_rule_gradients;

FLASHWAY_C_API flashway_status flashway_delta_rule_forward(
    const flashway_delta_rule_inputs* inputs, const flashway_delta_rule_outputs* outputs,
    const flashway_options* options);
FLASHWAY_C_API flashway_status flashway_delta_rule_backward(
    const flashway_delta_rule_inputs* inputs, const flashway_delta_rule_gradients* gradients,
    const flashway_options* options);

/* ---- The indexer of top-k sparse attention; docs/sparse.md describes it. Of the options, it takes
 * `mask`, `workspace`, and those for positions and threads. */

typedef struct flashway_indexer_inputs {
  size_t size;
  flashway_tensor q;       /* [batch, queries, heads, dim] */
  flashway_tensor k;       /* [batch, keys, 1, dim] */
  flashway_tensor weights; /* [batch, queries, heads, 1] */

  /* Each row's used tokens, as in flashway_inputs. */
  flashway_ints q_begins, q_ends, kv_begins, kv_ends;
  int64_t packed;
} flashway_indexer_inputs;

/* `lists` is [batch, 1, queries, count] of FLASHWAY_I32. */
FLASHWAY_C_API flashway_status flashway_top_keys(const flashway_indexer_inputs* inputs,
                                                 const flashway_tensor* lists,
                                                 const flashway_options* options);
/* `scores` is [batch, 1, queries, keys] of FLASHWAY_F32. */
FLASHWAY_C_API flashway_status flashway_key_scores(const flashway_indexer_inputs* inputs,
                                                   const flashway_tensor* scores,
                                                   const flashway_options* options);

/* ---- A paged cache of one layer's keys and values, as in paged_cache.h. Functions that
 * take a const one may run at once. */

typedef struct flashway_cache flashway_cache;

typedef struct flashway_cache_config {
  size_t size;
  int64_t kv_heads, dim, v_dim;
  int64_t keys, values; /* FLASHWAY_F32, _BF16, _F16, _I8 or _I4. */
  int64_t max_tokens;   /* 0 lets it grow as needed. */
  int64_t window;
  int64_t roll_back_depth; /* 0 means 64. */
} flashway_cache_config;

FLASHWAY_C_API flashway_status flashway_cache_create(const flashway_cache_config* config,
                                                     flashway_cache** cache);
/* The copy has the same ids, and shares each page until one of the two writes to it. */
FLASHWAY_C_API flashway_status flashway_cache_copy(const flashway_cache* cache,
                                                   flashway_cache** copy);
FLASHWAY_C_API void flashway_cache_free(flashway_cache* cache);

FLASHWAY_C_API flashway_status flashway_cache_add_sequence(flashway_cache* cache,
                                                           int64_t* sequence);
FLASHWAY_C_API flashway_status flashway_cache_fork(flashway_cache* cache, int64_t sequence,
                                                   int64_t* copy);
FLASHWAY_C_API flashway_status flashway_cache_release(flashway_cache* cache, int64_t sequence);
FLASHWAY_C_API flashway_status flashway_cache_roll_back(flashway_cache* cache, int64_t sequence,
                                                        int64_t tokens);
FLASHWAY_C_API flashway_status flashway_cache_keep(flashway_cache* cache, int64_t sequence,
                                                   int64_t from, flashway_ints numbers);

/* `options` may be null, and only says which threads to use. */
FLASHWAY_C_API flashway_status flashway_cache_append(flashway_cache* cache, flashway_ints sequences,
                                                     flashway_ints counts, const flashway_tensor* k,
                                                     const flashway_tensor* v,
                                                     const flashway_options* options);

/* `inputs` has only q, and perhaps a bias and sinks. */
FLASHWAY_C_API flashway_status flashway_cache_attend(const flashway_cache* cache,
                                                     flashway_ints sequences, flashway_ints counts,
                                                     const flashway_inputs* inputs,
                                                     const flashway_outputs* outputs,
                                                     const flashway_options* options);

FLASHWAY_C_API flashway_status flashway_cache_weights(const flashway_cache* cache,
                                                      flashway_ints sequences, flashway_ints counts,
                                                      const flashway_inputs* inputs,
                                                      const float* lse,
                                                      const flashway_tensor* weights,
                                                      const flashway_options* options);

FLASHWAY_C_API flashway_status flashway_cache_read(const flashway_cache* cache, int64_t sequence,
                                                   int64_t from, const flashway_tensor* k,
                                                   const flashway_tensor* v);

/* Sets `*size` to the number of bytes that a sequence saves to. With null `bytes` and a `capacity`
 * of 0, that is all that it does. Too small a capacity is refused. */
FLASHWAY_C_API flashway_status flashway_cache_save(const flashway_cache* cache, int64_t sequence,
                                                   void* bytes, int64_t capacity, int64_t* size);
FLASHWAY_C_API flashway_status flashway_cache_load(flashway_cache* cache, const void* bytes,
                                                   int64_t size, int64_t* sequence);

/* Either place for a result may be null. */
FLASHWAY_C_API flashway_status flashway_cache_length(const flashway_cache* cache, int64_t sequence,
                                                     int64_t* length, int64_t* first_held);
FLASHWAY_C_API flashway_status flashway_cache_usage(const flashway_cache* cache,
                                                    int64_t* free_tokens, int64_t* bytes_used);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
