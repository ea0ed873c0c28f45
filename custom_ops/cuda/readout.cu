#include "cuda/readout.h"
#include "cuda/rows.h"
#include "cuda/selection.cuh"

namespace paddle_infer::cuda {
namespace {

constexpr int kLookupThreads = 128;

// This kernel and the next two have a block for each entry of their table.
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

__global__ void __launch_bounds__(kMostRowThreads, 1)
    EditKernel(ScoreRows rows, const EditedRow* edits, Table<Change> changes) {
  const EditedRow edit = edits[blockIdx.x];
  const ScoreRow source = RowAt(rows, edit.source);
  float* scores = rows.edited + static_cast<size_t>(blockIdx.x) * rows.vocabulary;
  const bool is_edited =
      edit.source >= rows.normalized_count && edit.source - rows.normalized_count < rows.edited_count;
  if (!source.values || is_edited || edit.first_change < 0 || edit.end_change > changes.count) {
    for (int token = threadIdx.x; token < rows.vocabulary; token += blockDim.x) scores[token] = NAN;
    return;
  }
  VisitScores(source, [&](int token, float score) { scores[token] = score; });
  __syncthreads();
  for (int64_t index = int64_t{edit.first_change} + threadIdx.x; index < edit.end_change; index += blockDim.x) {
    const Change change = changes.entries[index];
    if (change.token < 0 || change.token >= rows.vocabulary) continue;
    const float score = source[change.token], repetition = change.repetition;
    const float scaled = repetition == 0 ? 0 : score < 0 ? score * repetition : score / repetition;
    scores[change.token] = static_cast<float>(scaled - change.subtracted);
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
  Launch(stream, EditKernel, rows.edited_count, threads, rows, job.edited_rows.entries, job.changes);
  DrawTokens(stream, rows, job.draws.entries, job.draws.count, job.picks);
  Launch(stream, RankKernel, job.rankings.count, threads, rows, job.rankings.entries, job.picks, job.pick_count);
  Launch(stream, LookUpScoresKernel, (job.lookups.count + kLookupThreads - 1) / kLookupThreads, kLookupThreads, rows,
         job.lookups, Table<int32_t>{job.picks, job.pick_count}, job.scores);
  GatherRows(stream, {const_cast<float*>(job.logits)}, job.rows, job.vocabulary, job.whole_rows.entries,
             job.whole_rows.count, {job.scores + job.lookups.count});
}

}  // namespace paddle_infer::cuda
