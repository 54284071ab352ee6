# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pumphouse_pipeline_health{pipeline="shop",health="blocked"}', values: "0 0 1 1 1"}
      - {series: pumphouse_pipelines, values: "1 1 0 0 0"}
    alert_rule_test:
      - {eval_time: 1m, alertname: PumphouseBlocked, exp_alerts: []}
      - eval_time: 4m
        alertname: PumphouseBlocked
        exp_alerts:
          - exp_labels: {pipeline: shop, health: blocked, severity: critical}
            exp_annotations:
              summary: shop is blocked, and its source keeps its log.
              next: pumphouse status shop
      - eval_time: 4m
        alertname: PumphousePipelinesGone
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Redis has lost every pipeline, and the sources keep their logs.
              next: pumphouse apply FILE

  # The last worker stops after a minute, and the size of the log is no longer exported.
  - interval: 15s
    input_series:
      - {series: 'pumphouse_log_measured{pipeline="shop"}', values: "1x4 0x40"}
      - {series: 'pumphouse_retained_bytes{pipeline="shop"}', values: "56x4 stale"}
    alert_rule_test:
      - {eval_time: 5m, alertname: PumphouseLogUnmeasured, exp_alerts: []}
      - eval_time: 7m
        alertname: PumphouseLogUnmeasured
        exp_alerts:
          - exp_labels: {pipeline: shop, severity: warning}
            exp_annotations:
              summary: Nobody measures the source's log for shop, so it may be growing.
              next: pumphouse status shop

  # One scrape falls into a change of owner.
  - interval: 15s
    input_series:
      - {series: 'pumphouse_retained_bytes{pipeline="shop"}', values: "20e9x20 stale 20e9x30"}
    alert_rule_test:
      - eval_time: 11m
        alertname: PumphouseLogGrowing
        exp_alerts:
          - exp_labels: {pipeline: shop, severity: warning}
            exp_annotations:
              summary: The source keeps more than 10 GB of log for shop.
              next: pumphouse status shop

  # `down` takes nothing, `slow` gains only now and then, and `back` is catching up well.
  - interval: 1m
    input_series:
      - {series: 'pumphouse_sink_detached{pipeline="shop",sink="replica"}', values: "0x30"}
      - {series: 'pumphouse_sink_detached{pipeline="shop",sink="down"}', values: "1x30"}
      - {series: 'pumphouse_sink_catching_up{pipeline="shop",sink="down"}', values: "0x30"}
      - {series: 'pumphouse_sink_falling_behind{pipeline="shop",sink="down"}', values: "0x30"}
      - {series: 'pumphouse_sink_detached{pipeline="shop",sink="slow"}', values: "1x20 0x9"}
      - {series: 'pumphouse_sink_catching_up{pipeline="shop",sink="slow"}', values: "1x20 stale"}
      - {series: 'pumphouse_sink_falling_behind{pipeline="shop",sink="slow"}', values: "1x8 0 1x10 stale"}
      - {series: 'pumphouse_sink_detached{pipeline="shop",sink="back"}', values: "1x30"}
      - {series: 'pumphouse_sink_catching_up{pipeline="shop",sink="back"}', values: "1x30"}
      - {series: 'pumphouse_sink_falling_behind{pipeline="shop",sink="back"}', values: "1 0x29"}
    alert_rule_test:
      - {eval_time: 9m, alertname: PumphouseSinkDetached, exp_alerts: []}
      - eval_time: 11m
        alertname: PumphouseSinkDetached
        exp_alerts:
          - exp_labels: {pipeline: shop, sink: down, severity: warning}
            exp_annotations:
              summary: Sink down of shop is detached, and is not catching up.
              next: pumphouse status shop
      - {eval_time: 14m, alertname: PumphouseSinkFallingBehind, exp_alerts: []}
      - eval_time: 16m
        alertname: PumphouseSinkFallingBehind
        exp_alerts:
          - exp_labels: {pipeline: shop, sink: slow, severity: warning}
            exp_annotations:
              summary: Sink slow of shop is slower than the source, so it cannot rejoin.
              next: pumphouse status shop
      - {eval_time: 22m, alertname: PumphouseSinkFallingBehind, exp_alerts: []}
