// Loads and runs a SavedModel as TF Serving does: LoadSavedModel, Session::Run, and no Python.
//
//   loader MODEL [OP_LIBRARY]
//
// It then reads commands, one to a line, and answers each with one line, "ok ..." or "error ...".
// A request is a folder that holds in/NAME, a serialized TensorProto, for each input.
//
//   run FOLDER        runs the request, and writes out/NAME for each output
//   add FOLDER        keeps the request for the next three commands
//   waited N          the milliseconds of each of N calls, from the host to the host
//   queued N          the milliseconds of N calls on the GPU's tensors; set TF_SYNC_ON_FINISH=0
//   threads T N       the milliseconds of T threads that each make N calls, as `waited` does
//   metrics           the op's monitoring metrics, as name,label,...=value

#include "tensorflow/cc/saved_model/loader.h"

#include <dlfcn.h>

#include <chrono>
#include <iostream>
#include <memory>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "tensorflow/core/common_runtime/device_mgr.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/lib/monitoring/collection_registry.h"
#include "tensorflow/core/platform/env.h"

namespace {

namespace tf = tensorflow;
using Clock = std::chrono::steady_clock;

constexpr char kGpu[] = "/job:localhost/replica:0/task:0/device:GPU:0";

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// TensorFlow keeps int32 and strings on the host, and feeds nothing else but floats from a GPU.
bool MayStayOnGpu(tf::DataType dtype) { return dtype == tf::DT_FLOAT || dtype == tf::DT_HALF; }

absl::Status MoveToGpu(tf::Tensor* tensor) {
  tf::GraphDef graph;
  tf::NodeDef &from = *graph.add_node(), &to = *graph.add_node();
  from.set_name("from");
  from.set_op("Placeholder");
  tf::AddNodeAttr("dtype", tensor->dtype(), &from);
  to.set_name("to");
  to.set_op("Identity");
  to.set_device(kGpu);
  to.add_input("from");
  tf::AddNodeAttr("T", tensor->dtype(), &to);
  const std::unique_ptr<tf::Session> session(tf::NewSession({}));
  TF_RETURN_IF_ERROR(session->Create(graph));

  tf::CallableOptions options;
  options.add_feed("from:0");
  options.add_fetch("to:0");
  (*options.mutable_fetch_devices())["to:0"] = kGpu;
  options.set_fetch_skip_sync(true);
  tf::Session::CallableHandle copy;
  std::vector<tf::Tensor> copied;
  TF_RETURN_IF_ERROR(session->MakeCallable(options, &copy));
  TF_RETURN_IF_ERROR(session->RunCallable(copy, {*tensor}, &copied, nullptr));
  *tensor = copied[0];
  return absl::OkStatus();
}

class Model {
 public:
  absl::Status Load(const std::string& folder) {
    TF_RETURN_IF_ERROR(tf::LoadSavedModel({}, {}, folder, {"serve"}, &bundle_));
    const auto found = bundle_.GetSignatures().find("serving_default");
    if (found == bundle_.GetSignatures().end()) return absl::NotFoundError("no serving_default");
    inputs_.assign(found->second.inputs().begin(), found->second.inputs().end());
    outputs_.assign(found->second.outputs().begin(), found->second.outputs().end());
    std::vector<tf::DeviceAttributes> devices;
    TF_RETURN_IF_ERROR(session().ListDevices(&devices));
    for (const auto& device : devices) has_gpu_ |= device.name() == kGpu;
    return absl::OkStatus();
  }

  absl::Status Run(const std::string& folder) {
    std::vector<tf::Tensor> tensors, results;
    TF_RETURN_IF_ERROR(Read(folder, &tensors));
    std::vector<std::pair<std::string, tf::Tensor>> feeds;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      feeds.emplace_back(inputs_[i].second.name(), tensors[i]);
    }
    std::vector<std::string> fetches;
    for (const auto& [key, info] : outputs_) fetches.push_back(info.name());
    TF_RETURN_IF_ERROR(session().Run(feeds, fetches, {}, &results));
    for (size_t i = 0; i < outputs_.size(); ++i) {
      tf::TensorProto proto;
      results[i].AsProtoTensorContent(&proto);
      const std::string path = folder + "/out/" + outputs_[i].first;
      TF_RETURN_IF_ERROR(tf::WriteBinaryProto(tf::Env::Default(), path, proto));
    }
    return absl::OkStatus();
  }

  absl::Status Add(const std::string& folder) {
    std::vector<tf::Tensor> tensors;
    TF_RETURN_IF_ERROR(Read(folder, &tensors));
    requests_.push_back(tensors);
    TF_RETURN_IF_ERROR(Prepare(&tensors));
    placed_.push_back(std::move(tensors));
    return absl::OkStatus();
  }

  absl::Status Time(bool queued, int calls, std::ostream& out) {
    if (requests_.empty()) return absl::FailedPreconditionError("add a request first");
    std::vector<double> times;
    times.reserve(calls);
    std::vector<tf::Tensor> results;
    auto start = Clock::now();
    for (int i = 0; i < calls; ++i) {
      const std::vector<tf::Tensor>& request = (queued ? placed_ : requests_)[i % placed_.size()];
      TF_RETURN_IF_ERROR(
          session().RunCallable(queued ? to_device_ : to_host_, request, &results, nullptr));
      if (queued && i + 1 == calls) TF_RETURN_IF_ERROR(WaitForDevices());
      if (!queued || i + 1 == calls) {
        times.push_back(MillisecondsSince(start));
        start = Clock::now();
      }
    }
    for (const double time : times) out << ' ' << time;
    return absl::OkStatus();
  }

  absl::Status TimeThreads(int count, int calls, std::ostream& out) {
    std::vector<absl::Status> statuses(count);
    std::vector<std::thread> threads;
    const auto start = Clock::now();
    for (absl::Status& status : statuses) {
      threads.emplace_back([&] {
        std::ostringstream ignored;
        status = Time(/*queued=*/false, calls, ignored);
      });
    }
    for (std::thread& thread : threads) thread.join();
    out << ' ' << MillisecondsSince(start);
    for (const absl::Status& status : statuses) TF_RETURN_IF_ERROR(status);
    return absl::OkStatus();
  }

 private:
  tf::Session& session() { return *bundle_.GetSession(); }

  absl::Status WaitForDevices() {
    const tf::DeviceMgr* devices = nullptr;
    TF_RETURN_IF_ERROR(session().LocalDeviceManager(&devices));
    for (tf::Device* device : devices->ListDevices()) TF_RETURN_IF_ERROR(device->Sync());
    return absl::OkStatus();
  }

  absl::Status Read(const std::string& folder, std::vector<tf::Tensor>* tensors) {
    for (const auto& [key, info] : inputs_) {
      tf::TensorProto proto;
      TF_RETURN_IF_ERROR(tf::ReadBinaryProto(tf::Env::Default(), folder + "/in/" + key, &proto));
      if (!tensors->emplace_back().FromProto(proto)) return absl::InvalidArgumentError(key);
    }
    return absl::OkStatus();
  }

  absl::Status Prepare(std::vector<tf::Tensor>* tensors) {
    if (!has_callables_) {
      TF_RETURN_IF_ERROR(MakeCallable(false, &to_host_));
      TF_RETURN_IF_ERROR(MakeCallable(true, &to_device_));
      has_callables_ = true;
    }
    for (tf::Tensor& tensor : *tensors) {
      if (has_gpu_ && MayStayOnGpu(tensor.dtype())) TF_RETURN_IF_ERROR(MoveToGpu(&tensor));
    }
    return absl::OkStatus();
  }

  absl::Status MakeCallable(bool is_queued, tf::Session::CallableHandle* handle) {
    tf::CallableOptions options;
    if (is_queued) options.mutable_run_options()->set_inter_op_thread_pool(-1);  // This thread.
    for (const auto& [key, info] : inputs_) {
      options.add_feed(info.name());
      if (is_queued && has_gpu_ && MayStayOnGpu(info.dtype())) {
        (*options.mutable_feed_devices())[info.name()] = kGpu;
      }
    }
    for (const auto& [key, info] : outputs_) {
      options.add_fetch(info.name());
      if (is_queued && has_gpu_ && MayStayOnGpu(info.dtype())) {
        (*options.mutable_fetch_devices())[info.name()] = kGpu;
        options.set_fetch_skip_sync(true);
      }
    }
    return session().MakeCallable(options, handle);
  }

  tf::SavedModelBundle bundle_;
  std::vector<std::pair<std::string, tf::TensorInfo>> inputs_, outputs_;
  bool has_gpu_ = false, has_callables_ = false;
  std::vector<std::vector<tf::Tensor>> requests_, placed_;
  tf::Session::CallableHandle to_host_ = 0, to_device_ = 0;
};

// From the registry that TF Serving's Prometheus exporter reads.
void PrintMetrics(std::ostream& out) {
  const auto metrics = tf::monitoring::CollectionRegistry::Default()->CollectMetrics({});
  for (const auto& [name, points] : metrics->point_set_map) {
    if (name.find("tftrt_ext") == std::string::npos) continue;
    for (const auto& point : points->points) {
      out << ' ' << name;
      for (const auto& label : point->labels) out << ',' << label.value;
      out << '=' << point->int64_value;
    }
  }
}

absl::Status Obey(Model& model, const std::string& line, std::ostream& out) {
  const std::string command = line.substr(0, line.find(' '));
  const std::string argument = line.substr(std::min(line.size(), command.size() + 1));
  if (command == "run") return model.Run(argument);
  if (command == "add") return model.Add(argument);
  if (command == "waited" || command == "queued") {
    return model.Time(command == "queued", std::max(1, std::atoi(argument.c_str())), out);
  }
  if (command == "threads") {
    int count = 1, calls = 1;
    std::istringstream(argument) >> count >> calls;
    return model.TimeThreads(std::max(1, count), std::max(1, calls), out);
  }
  if (command != "metrics") return absl::InvalidArgumentError("unknown command " + command);
  PrintMetrics(out);
  return absl::OkStatus();
}

void Answer(const absl::Status& status, const std::string& details = "") {
  std::string message = status.ToString();
  std::replace(message.begin(), message.end(), '\n', ' ');
  std::cout << (status.ok() ? "ok" + details : "error " + message) << std::endl;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2 && count != 3) {
    std::cerr << "usage: loader MODEL [OP_LIBRARY]\n";
    return 2;
  }
  // The wheel's library registers the ops as it opens. Without it, they must have been preloaded.
  Model model;
  const bool has_ops = count == 2 || dlopen(arguments[2], RTLD_NOW);
  const absl::Status loaded = has_ops ? model.Load(arguments[1]) : absl::NotFoundError(dlerror());
  Answer(loaded);
  if (!loaded.ok()) return 1;
  for (std::string line; std::getline(std::cin, line);) {
    std::ostringstream details;
    const absl::Status status = Obey(model, line, details);
    Answer(status, details.str());
  }
}
