#include "cuda/readout.h"
#include "cuda/rows.h"
#include "cuda/selection.cuh"

namespace paddle_infer::cuda {
namespace {

constexpr int kLookupThreads = 128;

// All kernels but the last have a block for each entry of their table.
__global__ void __launch_bounds__(kMostRowThreads, 1) NormalizeKernel(ScoreRows rows) {
  const ScoreRow row = LogitsRow(rows, rows.normalized_sources[blockIdx.x]);
  const int best = BestToken(row);
  const float largest = best < 0 ? NAN : row[best];
  float sum = 0;
  VisitScores(row, [&](int, float logit) { sum += expf(logit - largest); });
  sum = ReduceBlock(sum, Sum{});
  if (threadIdx.x > 0) return;
  rows.normalizers[2 * blockIdx.x] = largest;
  rows.normalizers[2 * blockIdx.x + 1] = logf(sum);
}

// One pass copies the row through its mask. The factor and the biases then touch only their own tokens.
__global__ void __launch_bounds__(kMostRowThreads, 1)
    EditKernel(ScoreRows rows, const EditedRow* edits, Table<int32_t> tokens, Table<double> biases,
               Table<uint32_t> masks) {
  const EditedRow edit = edits[blockIdx.x];
  const ScoreRow source = RowAt(rows, edit.source);
  float* scores = rows.edited + static_cast<size_t>(blockIdx.x) * rows.vocabulary;
  const int mask_size = (rows.vocabulary - 1) / 32 + 1;
  const bool chained = edit.source >= rows.normalized_count && edit.source - rows.normalized_count < rows.edited_count;
  const bool has_tokens = 0 <= edit.first_scaled && edit.first_scaled <= edit.first_biased &&
                          edit.first_biased <= edit.end && edit.end <= tokens.count;
  const bool valid = source.values && !chained && has_tokens && edit.first_bias >= 0 &&
                     edit.end - edit.first_biased <= biases.count - edit.first_bias &&
                     edit.mask < masks.count / mask_size;
  if (!valid) {
    for (int token = threadIdx.x; token < rows.vocabulary; token += blockDim.x) scores[token] = NAN;
    return;
  }
  const uint32_t* mask = edit.mask < 0 ? nullptr : masks.entries + edit.mask * mask_size;
  const auto allowed = [&](int token) { return !mask || (mask[token >> 5] >> (token & 31) & 1); };
  const auto editable = [&](int token) { return token >= 0 && token < rows.vocabulary && allowed(token); };

  VisitScores(source, [&](int token, float score) { scores[token] = allowed(token) ? score : kBarredScore; });
  __syncthreads();
  for (int64_t index = int64_t{edit.first_scaled} + threadIdx.x; index < edit.first_biased; index += blockDim.x) {
    const int token = tokens.entries[index];
    if (!editable(token)) continue;
    const float score = source[token];  // From the source, so that a token that repeats is scaled once.
    scores[token] = score < 0 ? score * edit.factor : score / edit.factor;
  }
  __syncthreads();
  for (int64_t index = threadIdx.x; index < edit.end - edit.first_biased; index += blockDim.x) {
    const int token = tokens.entries[edit.first_biased + index];
    if (editable(token)) scores[token] = static_cast<float>(scores[token] + biases.entries[edit.first_bias + index]);
  }
}

__global__ void __launch_bounds__(kMostRowThreads, 1)
    RankKernel(ScoreRows rows, const Ranking* rankings, int32_t* picks, int pick_count) {
  __shared__ Histogram histogram;
  __shared__ int picked;
  const Ranking ranking = rankings[blockIdx.x];
  if (ranking.first_pick < 0 || ranking.count <= 0 || ranking.count > pick_count - ranking.first_pick) return;
  picks += ranking.first_pick;
  const ScoreRow row = RowAt(rows, ranking.row);
  if (ranking.count > row.size) {
    for (int place = threadIdx.x; place < ranking.count; place += blockDim.x) picks[place] = -1;
    return;
  }
  if (threadIdx.x == 0) picked = 0;
  const Edge edge = FindRank(row, histogram, ranking.count);
  const int last_tie = FindToken(
      row, [&](float score) { return Amount{OrderKey(score) == edge.key}; }, [&](Amount) { return edge.left; });
  VisitScores(row, [&](int token, float score) {
    const uint32_t key = OrderKey(score);
    if (key < edge.key || (key == edge.key && token > last_tie)) return;
    if (const int place = atomicAdd(&picked, 1); place < ranking.count) picks[place] = token;
  });
}

__global__ void LookUpScoresKernel(ScoreRows rows, Table<ScoreLookup> lookups, Table<int32_t> picks, float* scores) {
  const int index = blockIdx.x * kLookupThreads + threadIdx.x;
  if (index >= lookups.count) return;
  const ScoreRow row = RowAt(rows, lookups.entries[index].row);
  int token = lookups.entries[index].token;
  if (token < 0 && -1 - token < picks.count) token = picks.entries[-1 - token];
  scores[index] = token >= 0 && token < row.size ? row[token] : NAN;
}

}  // namespace

void ReadOut(Stream stream, const Readout& job) {
  ScoreRows rows = PlainRows(job.logits, job.rows, job.vocabulary);
  rows.normalized_count = job.normalized_rows.count;
  rows.normalized_sources = job.normalized_rows.entries;
  rows.normalizers = job.scratch + static_cast<size_t>(job.edited_rows.count) * job.vocabulary;
  rows.edited_count = job.edited_rows.count;
  rows.edited = job.scratch;

  const unsigned threads = RowThreads(job.vocabulary);
  Launch(stream, NormalizeKernel, rows.normalized_count, threads, rows);
  Launch(stream, EditKernel, rows.edited_count, threads, rows, job.edited_rows.entries, job.edit_tokens, job.biases,
         job.mask_words);
  DrawTokens(stream, rows, job.draws.entries, job.draws.count, job.picks);
  Launch(stream, RankKernel, job.rankings.count, threads, rows, job.rankings.entries, job.picks, job.pick_count);
  Launch(stream, LookUpScoresKernel, (job.lookups.count + kLookupThreads - 1) / kLookupThreads, kLookupThreads, rows,
         job.lookups, Table<int32_t>{job.picks, job.pick_count}, job.scores);
  GatherRows(stream, {const_cast<float*>(job.logits)}, job.rows, job.vocabulary, job.whole_rows.entries,
             job.whole_rows.count, {job.scores + job.lookups.count});
}

}  // namespace paddle_infer::cuda
