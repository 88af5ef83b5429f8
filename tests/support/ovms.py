LLM_GRAPH = """# It has each of the spellings that such files are found in.
input_stream: "HTTP_REQUEST_PAYLOAD:input"
node: {
  name: 'LLMExecutor'  # a } in a comment
  calculator: "HttpLLMCalculator"
  input_stream_info { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      models_path: "./",
      plugin_config: '{ "NUM_STREAMS": "1" }',
      enable_prefix_caching:false
      cache_size: 1
      max_num_seqs:8,
      max_num_batched_tokens: 8192,
      max_tokens_limit: 100,
      pipeline_type: LM_CB,
      tool_parser: "qwen3coder",
      device: "CPU",
    }
  }
  input_stream_handler { options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "L" } } } }
}
"""
