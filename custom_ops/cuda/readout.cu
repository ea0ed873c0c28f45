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

// What is known of a token: two flags, and above them how often it was generated.
constexpr uint32_t kInPrompt = 1, kBarred = 2, kGeneratedOnce = 4;

__device__ float Penalized(float score, uint32_t marks, const EditedRow& edit) {
  if (!marks) return score;
  if (marks & kBarred) return kBarredScore;
  score = score < 0 ? score * edit.repetition : score / edit.repetition;
  const uint32_t times = marks / kGeneratedOnce;
  return times ? static_cast<float>(score - (times * edit.frequency + edit.presence)) : score;
}

// The new row holds its tokens' marks until it holds their scores, so the host need not sort or count any tokens.
__global__ void __launch_bounds__(kMostRowThreads, 1)
    EditKernel(ScoreRows rows, const EditedRow* edits, Table<int32_t> tokens) {
  const EditedRow edit = edits[blockIdx.x];
  const ScoreRow source = RowAt(rows, edit.source);
  uint32_t* words = reinterpret_cast<uint32_t*>(rows.edited) + static_cast<size_t>(blockIdx.x) * rows.vocabulary;
  const bool chained = edit.source >= rows.normalized_count && edit.source - rows.normalized_count < rows.edited_count;
  const bool valid = source.values && !chained && edit.first_prompt >= 0 && edit.end <= tokens.count;
  for (int token = threadIdx.x; token < rows.vocabulary; token += blockDim.x) {
    words[token] = valid ? 0 : __float_as_uint(NAN);
  }
  if (!valid) return;
  __syncthreads();
  for (int64_t index = int64_t{edit.first_prompt} + threadIdx.x; index < edit.end; index += blockDim.x) {
    const int token = tokens.entries[index];
    if (token < 0 || token >= rows.vocabulary) continue;
    if (index >= edit.first_generated && index < edit.first_barred) {
      atomicAdd(&words[token], kGeneratedOnce);
    } else {
      atomicOr(&words[token], index < edit.first_generated ? kInPrompt : kBarred);
    }
  }
  __syncthreads();
  constexpr int kInFlight = 8;
  for (int first = threadIdx.x; first < rows.vocabulary; first += kInFlight * blockDim.x) {
    float scores[kInFlight];
    uint32_t marks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int token = first + i * blockDim.x;
      scores[i] = token < rows.vocabulary ? source[token] : 0;
      marks[i] = token < rows.vocabulary ? words[token] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int token = first + i * blockDim.x;
      if (token < rows.vocabulary) words[token] = __float_as_uint(Penalized(scores[i], marks[i], edit));
    }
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
  Launch(stream, EditKernel, rows.edited_count, threads, rows, job.edited_rows.entries, job.edit_tokens);
  DrawTokens(stream, rows, job.draws.entries, job.draws.count, job.picks);
  Launch(stream, RankKernel, job.rankings.count, threads, rows, job.rankings.entries, job.picks, job.pick_count);
  Launch(stream, LookUpScoresKernel, (job.lookups.count + kLookupThreads - 1) / kLookupThreads, kLookupThreads, rows,
         job.lookups, Table<int32_t>{job.picks, job.pick_count}, job.scores);
  GatherRows(stream, {const_cast<float*>(job.logits)}, job.rows, job.vocabulary, job.whole_rows.entries,
             job.whole_rows.count, {job.scores + job.lookups.count});
}

}  // namespace paddle_infer::cuda
