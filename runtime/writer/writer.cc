#include "summaryd/writer.h"

#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>
#include <stdexcept>
#include <tuple>

#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/writer/cpp_endings.h"
#include "runtime/writer/writer_core.h"

namespace summaryd {
namespace {

void ThrowIfError(const absl::Status& status) {
  if (absl::IsAborted(status)) {
    const StopRequest stop = ParseStop(MessageOf(status));
    throw Stopped(stop.text, stop.incident);
  }
  if (!status.ok()) throw std::invalid_argument("summaryd: " + MessageOf(status));
}

// The summaryd binary that was installed with this library, or else none.
std::string FindProgram() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&FindProgram), &library) == 0) return "";
  std::error_code error;
  const auto folder = std::filesystem::canonical(library.dli_fname, error).parent_path();
  for (const char* bin : {SUMMARYD_BIN_FROM_LIB, "../bin"}) {
    const std::string program = (folder / bin / "summaryd").lexically_normal();
    if (!error && access(program.c_str(), X_OK) == 0) return program;
  }
  return "";
}

When At(int64_t step) { return {.step = step, .wall_time_unix_seconds = std::nullopt}; }

}  // namespace

Writer::Writer(const Options& options) {
  WatchCppEndings();
  auto core = WriterCore::Create({.log_dir = options.log_dir,
                                  .comment = "",
                                  .address = options.address,
                                  .run = options.run,
                                  .rank = options.rank,
                                  .purge_step = options.purge_step,
                                  .filename_suffix = options.filename_suffix,
                                  .program = FindProgram()});
  ThrowIfError(core.status());
  core_ = *std::move(core);
}

Writer::Writer(Writer&& other) noexcept = default;

Writer& Writer::operator=(Writer&& other) noexcept {
  if (this != &other) {
    if (core_) core_->Close();
    core_ = std::move(other.core_);
  }
  return *this;
}

Writer::~Writer() {
  // A signal handler has called exit() inside one of this thread's calls, so the writer's state is
  // not safe to touch.
  if (WritersLock::Reentered()) std::ignore = core_.release();
  if (core_) core_->Close();
}

void Writer::AddScalar(std::string_view tag, double value, int64_t step) {
  ThrowIfError(core_->AddScalar(tag, value, At(step)));
}

void Writer::AddText(std::string_view tag, std::string_view text, int64_t step) {
  ThrowIfError(core_->AddText(tag, text, At(step)));
}

void Writer::Alert(std::string_view text, std::string_view severity) {
  ThrowIfError(core_->Alert(text, severity));
}

bool Writer::Flush(std::chrono::duration<double> timeout) { return core_->Flush(timeout.count()); }

void Writer::Close() { core_->Close(); }

void Writer::LogTap(std::string_view name, const TensorView& values, int64_t step) {
  ThrowIfError(core_->Tap(name, CheckFinite(values), step));
}

void Writer::LogHistogram(std::string_view tag, const TensorView& values, int64_t step) {
  ThrowIfError(core_->AddHistogram(tag, values, {}, At(step)));
}

void Writer::LogImage(std::string_view tag, const TensorView& pixels, int64_t step,
                      std::string_view format) {
  if (format.empty()) {
    const size_t rank = pixels.dimensions.size();
    format = std::string_view("NCHW").substr(4 - std::clamp<size_t>(rank, 2, 4));
  }
  ThrowIfError(core_->AddImage(tag, pixels, format, At(step)));
}

void Writer::LogImage(std::string_view tag, const TensorView& pixels, int64_t step,
                      const ImageShape& shape) {
  const int64_t count = ElementCount(pixels);
  const auto longest = std::ranges::max_element(pixels.dimensions, {}, &Dimension::size);
  int64_t row = 0;
  int64_t needed = 0;
  const bool fits = std::min({shape.height, shape.width, shape.channels}) >= 0 &&
                    !__builtin_mul_overflow(shape.width, shape.channels, &row) &&
                    !__builtin_mul_overflow(shape.height, row, &needed) && needed == count;
  if (!fits || longest == pixels.dimensions.end() || (count > 0 && longest->size != count)) {
    ThrowIfError(Invalid("tag %s: shape %s is not a flat array of %d x %d x %d values", Quoted(tag),
                         ShapeOf(pixels), shape.height, shape.width, shape.channels));
  }
  const int64_t stride = longest->stride_bytes;
  LogImage(tag,
           {.data = pixels.data,
            .type = pixels.type,
            .dimensions = {{.size = shape.height, .stride_bytes = row * stride},
                           {.size = shape.width, .stride_bytes = shape.channels * stride},
                           {.size = shape.channels, .stride_bytes = stride}}},
           step, "HWC");
}

}  // namespace summaryd
